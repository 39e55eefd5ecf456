"""The page's data, since it downloads nothing: questions about Python's own library."""

import hashlib
import json
import re
from pathlib import Path

from everyrank.common.files import replacing
from everyrank.data import text

_DOCUMENTED = re.compile(r'^def ([a-z]\w*)\(.*\):\n +"""([A-Z][ -~]{10,60}\.)(?:"""|\n)', re.M)


def write_data(cache: Path) -> Path:
    """Each answer is the first line of a docstring in Python's own library."""
    lines = []
    for source in text.sample_files():
        for name, summary in _DOCUMENTED.findall(source.read_text(encoding="utf-8")):
            messages = [
                {"role": "user", "content": f"What does {source.stem}.{name} do?"},
                {"role": "assistant", "content": summary},
            ]
            lines.append(json.dumps({"messages": messages}) + "\n")
    content = "".join(lines).encode()
    digest = hashlib.sha256(content).hexdigest()[:16]  # named so, it replaces no other file
    path = cache / f"docstrings-{digest}" / "docstrings.jsonl"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.write_bytes(content)
    return path
