"""Compiling library/ into the user's cache, against the headers that come with their torch."""

import hashlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from everyrank.common.files import user_cache
from everyrank.errors import BadInput

SOURCES = Path(__file__).resolve().parent / "library"
#: torch opens the driver and NVML by these names, and gets the one library for both.
DRIVER, NVML = "libcuda.so.1", "libnvidia-ml.so.1"
FLAGS = ["-std=c++17", "-O1", "-Wall", "-Wextra", "-fPIC", "-pthread"]
# nccl.h includes CUDA's headers for small floats, which need others that no wheel brings.
FLAGS += [f"-D__CUDA_{name}_H__" for name in ("FP16", "BF16", "FP8")]
OLDEST_GCC = 12
#: The dynamic linker splits LD_PRELOAD at these, and has no way to escape them.
_SEPARATORS = re.compile("[ :]")


def library() -> Path:
    """The path of the compiled library. The first call compiles it, which takes some seconds."""
    if sys.platform != "linux":
        raise BadInput("simulated GPUs need Linux. Use a container, WSL or a cluster's login node.")
    site_packages, torch_build, cuda_major = _find_torch()
    key = _cache_key(torch_build)
    # A process on simulated GPUs has the library already, whatever its own cache folder is.
    for preloaded in map(Path, _SEPARATORS.split(os.environ.get("LD_PRELOAD", ""))):
        if preloaded.parts[-2:] == (key, DRIVER) and preloaded.exists():
            return preloaded
    cache = user_cache("simulator")
    remedy = "Set XDG_CACHE_HOME to another folder."
    if _SEPARATORS.search(str(cache)):
        raise BadInput(
            f"simulated GPUs cannot load from '{cache}', which has a space or a colon. {remedy}"
        )
    if not (cache / key).exists():
        _require_compiler()
        includes = _include_folders(site_packages, cuda_major)
        try:
            _compile_once(cache / key, includes)
        except OSError as error:
            raise BadInput(
                f"simulated GPUs cannot be compiled into {cache}: {error.strerror}. {remedy}"
            ) from None
    return cache / key / DRIVER


def _find_torch() -> tuple[Path, str, str]:
    """The folder that holds torch, the text of its version.py, and its major version of CUDA.

    It does not import torch, which takes seconds.
    """
    spec = importlib.util.find_spec("torch")
    if spec and spec.origin:
        package = Path(spec.origin).parent
        build = (package / "version.py").read_text(encoding="utf-8")
        if cuda := re.search(r"^cuda\b.*= '(\d+)\.\d+'", build, re.M):
            return package.parent, build, cuda[1]
    raise BadInput(
        "simulated GPUs need a CUDA build of torch, and this Python has none. "
        "On Linux, PyPI's torch is one, and it installs without a GPU."
    )


def _cache_key(torch_build: str) -> str:
    # A cluster's nodes share one home folder, and may differ in their processor or C library.
    machine = [platform.machine(), *platform.libc_ver()]
    digest = hashlib.sha256("\0".join([torch_build, *machine, *FLAGS]).encode())
    for source in sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _require_compiler() -> None:
    need = f"simulated GPUs need g++ {OLDEST_GCC} or newer"
    if not shutil.which("g++"):
        raise BadInput(f"{need}, and PATH has no g++. On Debian or Ubuntu: apt-get install g++")
    printed = subprocess.run(["g++", "-dumpversion"], capture_output=True, text=True).stdout
    if (major := re.match(r"\d+", printed)) and int(major[0]) < OLDEST_GCC:
        raise BadInput(f"{need}, and the first on PATH is {printed.strip()}.")


def _include_folders(site_packages: Path, cuda_major: str) -> list[Path]:
    wheels = [f"nvidia/cu{cuda_major}", "nvidia/cuda_runtime", "nvidia/nccl"]
    wheels.append("triton/backends/nvidia")  # for crt/, which the runtime's wheel leaves out
    includes = [site_packages / wheel / "include" for wheel in wheels]
    for header in ("cuda_runtime_api.h", "nccl.h", "crt/host_defines.h"):
        if not any((folder / header).exists() for folder in includes):
            raise BadInput(
                f"simulated GPUs need {header}, from the nvidia-* and triton wheels that "
                f"pip installs with torch. It is not under {site_packages}."
            )
    return includes


def _compile_once(folder: Path, includes: list[Path]) -> None:
    """Of processes that start together, one compiles and the others wait for it."""
    import fcntl  # Windows has none

    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / "lock").open("w") as lock:
        with suppress(OSError):  # some cluster file systems have no locks: then each one compiles
            fcntl.flock(lock, fcntl.LOCK_EX)
        if folder.exists():
            return
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            built = _compile(Path(scratch), includes)
            try:
                built.rename(folder)  # so the folder is either whole or absent
            except OSError:
                if not folder.exists():
                    raise


def _compile(scratch: Path, includes: list[Path]) -> Path:
    """Returns a folder in ``scratch`` that holds the library under both of its names."""
    headers = [f"-isystem{include}" for include in includes]

    def run(*arguments: str | Path) -> None:
        command = ["g++", *FLAGS, *headers, *map(str, arguments)]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
        if done.returncode:
            raise BadInput(f"the simulated GPUs did not compile:\n{done.stderr}")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda source: run("-c", source), SOURCES.glob("*.cpp")))
    built = scratch / "built"
    built.mkdir()
    objects = sorted(scratch.glob("*.o"))
    run("-shared", f"-Wl,-soname,{DRIVER}", *objects, "-ldl", "-o", built / DRIVER)
    (built / NVML).symlink_to(DRIVER)
    return built
