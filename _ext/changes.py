"""In a preview, the banner that leads to the pages which differ from the revision ``BASE``."""

import os
import subprocess
from html import escape
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment

from _ext import layout
from everyrank import catalog
from everyrank.common.wording import counted

#: A change here can show on any page.
_SHARED = ("everyrank", "_ext", "_static", "conf.py", "requirements.txt")
_SHOWN_AT_ONCE = 6


def _changed_files(root: Path, base: str) -> set[Path]:
    def git(*arguments: str) -> list[str]:
        done = subprocess.run(["git", *arguments], cwd=root, capture_output=True, check=True)
        return os.fsdecode(done.stdout).split("\0")[:-1]

    diff = ("diff", "-z", "--name-only", "--no-renames", "--relative", "--merge-base")
    names = git(*diff, "--end-of-options", base, "--")
    names += git("ls-files", "-z", "--others", "--exclude-standard")
    return {root / name for name in names}


def _touched(env: BuildEnvironment, changed: set[Path]) -> tuple[list[str], list[str]]:
    """The pages that are made from these files, and the shared files that are no page's own."""
    root = Path(env.srcdir)
    folders = {
        layout.docname(p): (p.folder, layout.records_folder(p)) for p in catalog.programs(root)
    }
    folders |= {
        f"{to}/index": (root / of / "index.rst",) * 2 for of, to in catalog.GALLERIES.items()
    }
    pages, claimed = [], set()
    for page in layout.reading_order(env):
        sources = [Path(env.doc2path(page)), *folders.get(page, ())]
        sources += [(root / path).resolve() for path in env.dependencies.get(page, ())]
        if own := {path for path in changed if any(map(path.is_relative_to, sources))}:
            pages.append(page)
            claimed |= {path for path in own if not path.is_relative_to(root / "everyrank")}
    shared = (path.relative_to(root) for path in sorted(changed - claimed))
    return pages, [path.as_posix() for path in shared if path.parts[0] in _SHARED]


def find(app: Sphinx, env: BuildEnvironment) -> list[str]:
    """Every page is written again when the banner is not that of the last build."""
    banner: dict[str, Any] | None = None
    if base := os.environ.get("BASE"):
        try:
            pages, shared = _touched(env, _changed_files(Path(app.srcdir), base))
            banner = {"base": base, "pages": pages, "shared": shared}
        except (OSError, subprocess.CalledProcessError):
            banner = {"base": base}
    before = getattr(env, "everyrank_changes", None)
    vars(env)["everyrank_changes"] = banner
    return [] if banner == before else list(env.found_docs)


def announce(app: Sphinx, page: str, template: str, context: dict[str, Any], tree: Any) -> None:
    if not (banner := getattr(app.env, "everyrank_changes", None)):
        return
    base = f"<code>{escape(banner['base'])}</code>"
    if "pages" not in banner:
        context["theme_announcement"] = f"Preview: git could not compare this build with {base}."
        return
    links = [
        f'<a href="{escape(context["pathto"](name))}">{escape(app.env.titles[name].astext())}</a>'
        for name in banner["pages"]
    ]
    html = f"Preview: {counted(len(links), 'page')} changed since {base}. "
    html += " · ".join(links[:_SHOWN_AT_ONCE])
    html += _folded(f"{len(links) - _SHOWN_AT_ONCE} more", links[_SHOWN_AT_ONCE:])
    files = [f"<code>{escape(name)}</code>" for name in banner["shared"]]
    html += _folded("Shared files changed, which any page may show", files)
    context["theme_announcement"] = f'<div class="er-changes">{html}</div>'


def _folded(label: str, items: list[str]) -> str:
    return f"<details><summary>{label}</summary>{' · '.join(items)}</details>" if items else ""
