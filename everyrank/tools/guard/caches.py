"""The libraries' caches. What a run adds to them is real, so nothing is downloaded or built twice.

What was in them before the run is guarded like any other file.
"""

import functools
import getpass
import hashlib
import os

from everyrank.tools.guard.real import mode_of, real_io

#: Each names a cache, in place of its default below.
_VARIABLES = (
    "HF_HUB_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "HF_MODULES_CACHE",
    "HF_ASSETS_CACHE",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TIKTOKEN_CACHE_DIR",
    "MPLCONFIGDIR",
)
_real_path = functools.cache(os.path.realpath)


def _folders(project: str) -> list[str]:
    """By the environment as it is now, since scripts set ``HF_HOME`` themselves.

    Not all of ``~/.cache``: some programs keep their checkpoints there.
    """
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    hugging_face = os.environ.get("HF_HOME") or f"{cache}/huggingface"
    torch = os.environ.get("TORCH_HOME") or f"{cache}/torch"
    temp = os.environ.get("TMPDIR") or "/tmp"  # gettempdir() would write a file to find out
    folders = [
        *(f"{hugging_face}/{name}" for name in ("hub", "datasets", "modules", "assets")),
        f"{torch}/hub",
        f"{cache}/torch_extensions",
        f"{cache}/matplotlib",
        f"{cache}/everyrank",
        "~/.triton",
        f"{temp}/torchinductor_{_user()}",
        f"{temp}/data-gym-cache",  # tiktoken's
        *filter(None, map(os.environ.get, _VARIABLES)),
    ]
    real = [_real_path(os.path.abspath(os.path.expanduser(folder))) for folder in folders]
    # A variable such as HF_HUB_CACHE=. does not make a cache of the user's project.
    return [folder for folder in real if not project.startswith(f"{folder}/")]


@functools.cache
def _user() -> str:
    """As torch's compiler names the user."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid_{os.getuid()}"


class Caches:
    def __init__(self, record: str) -> None:
        """``record`` is a folder, with an empty file for each path that the run has added."""
        self._record = record
        self._project = f"{os.getcwd()}/"

    def contain(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{folder}/") for folder in _folders(self._project))

    def are_inside(self, path: str) -> bool:
        return any(folder.startswith(f"{path}/") for folder in _folders(self._project))

    def note_added(self, path: str) -> None:
        real_io.open(self._marker(path), "wb").close()

    def was_added(self, path: str) -> bool:
        """Whether the run added it, or a folder that it is in."""
        while path != "/" and not mode_of(self._marker(path)):
            path = os.path.dirname(path)
        return path != "/"

    def _marker(self, path: str) -> str:
        return f"{self._record}/{hashlib.sha256(os.fsencode(path)).hexdigest()}"
