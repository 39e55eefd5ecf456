"""Install what the job needs, and leave your own environment alone: ``python install.py FOLDER``.

FOLDER becomes a virtual environment that also sees the packages of the Python that runs this. So
pip adds only what that Python lacks, and needs no network if it lacks nothing.
"""

import importlib.util
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

REQUIREMENTS = Path(__file__).with_name("job-requirements.txt")


def main(folder: Path) -> None:
    inherited = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    inherited += site.getsitepackages()
    lines = "".join(f"import site; site.addsitedir({path!a})\n" for path in inherited)
    pth_file = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}), "inherited.pth")
    if not pth_file.exists() or pth_file.read_text(encoding="ascii") != lines:
        needs_pip = importlib.util.find_spec("pip") is None
        venv.create(folder, symlinks=True, with_pip=needs_pip)
        pth_file.write_text(lines, encoding="ascii")
    pip = [str(folder / "bin/python"), "-m", "pip", "install", "--quiet", "--retries", "1"]
    if subprocess.run([*pip, "--requirement", str(REQUIREMENTS)]).returncode:
        sys.exit(
            f"error: pip could not install {REQUIREMENTS}. If this node has no internet, run the "
            "command in JOB.md on the login node, and submit again."
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
