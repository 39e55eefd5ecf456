"""Compiling library/ against the headers that come with the installed torch."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCES = Path(__file__).resolve().parent / "library"
#: torch opens the driver and NVML by these names, and gets the one library for both.
DRIVER, NVML = "libcuda.so.1", "libnvidia-ml.so.1"
FLAGS = ["-std=c++17", "-O1", "-Wall", "-Wextra", "-fPIC", "-pthread"]
# nccl.h includes CUDA's headers for small floats, which need others that no wheel brings.
FLAGS += [f"-D__CUDA_{name}_H__" for name in ("FP16", "BF16", "FP8")]


class Unavailable(RuntimeError):
    """This machine lacks something that the stand-in needs."""


def library():
    """The path of the compiled library. Each version of the source is compiled once."""
    cuda, includes = _cuda_and_its_headers()
    digest = hashlib.sha256(" ".join([cuda, *FLAGS]).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    folder = ROOT / "_build/standin" / digest.hexdigest()[:16]
    if not folder.exists():
        import fcntl

        folder.parent.mkdir(parents=True, exist_ok=True)
        with (folder.parent / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                _compile(folder, includes)
    return folder / DRIVER


def _cuda_and_its_headers():
    """Found without importing torch, which takes seconds."""
    torch = importlib.util.find_spec("torch")
    package = Path(torch.origin).parent if torch else None
    version = (package / "version.py").read_text(encoding="utf-8") if package else ""
    if not (cuda := re.search(r"^cuda\b.*= '(\d+)\.\d+'", version, re.M)):
        raise Unavailable(
            "The stand-in GPUs need a CUDA build of torch, and this Python has none. "
            "On Linux, PyPI's torch is one: install it without TORCH_INDEX."
        )
    folders = [f"nvidia/cu{cuda[1]}", "nvidia/cuda_runtime", "nvidia/nccl"]
    folders.append("triton/backends/nvidia")  # for crt/, which the runtime's wheel leaves out
    includes = [package.parent / folder / "include" for folder in folders]
    for header in ("cuda_runtime_api.h", "nccl.h", "crt/host_defines.h"):
        if not any((folder / header).exists() for folder in includes):
            raise Unavailable(
                f"The stand-in GPUs need {header}, from the nvidia-* and triton wheels that "
                f"pip installs with torch. It is not under {package.parent}."
            )
    return cuda[1], includes


def _compile(folder, includes):
    if not shutil.which("g++"):
        raise Unavailable(
            "The stand-in GPUs need g++ 12 or newer. On Debian or Ubuntu: apt-get install g++"
        )
    headers = [f"-isystem{include}" for include in includes]
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:

        def run(*arguments):
            command = ["g++", *FLAGS, *headers, *arguments]
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
            if done.returncode:
                raise Unavailable(f"The stand-in GPUs did not compile:\n{done.stderr}")

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda source: run("-c", source), SOURCES.glob("*.cpp")))
        built = Path(scratch, "built")
        built.mkdir()
        objects = sorted(Path(scratch).glob("*.o"))
        run("-shared", f"-Wl,-soname,{DRIVER}", *objects, "-ldl", "-o", built / DRIVER)
        (built / NVML).symlink_to(DRIVER)
        built.rename(folder)
