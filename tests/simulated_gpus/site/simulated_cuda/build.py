"""Compiles ../../csrc for the running Python and its torch, once, and loads it."""

import ctypes
import fcntl
import hashlib
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

SOURCES = Path(__file__).parents[2] / "csrc"
LIBRARY = "_simulated_cuda.so"


def load(torch_folder):
    """Call it before ``torch._C`` is imported. Afterwards ``_simulated_cuda`` can be imported."""
    library = build(Path(torch_folder))
    ctypes.CDLL(str(library))
    sys.path.append(str(library.parent))


def build(torch):
    version = runpy.run_path(str(torch / "version.py"))
    if version.get("cuda") or version.get("hip"):
        raise ImportError(
            f"Simulated GPUs need a CPU build of torch, but {sys.executable} has "
            f"{version['__version__']}, which is built for GPUs. Install torch from "
            "https://download.pytorch.org/whl/cpu, or run the command on real GPUs."
        )
    command = compile_command(torch)
    digest = hashlib.sha256(repr((command, version["git_version"], sys.version)).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "nbdist-simulated-gpus" / f"{version['__version__']}-{digest.hexdigest()[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / LIBRARY).exists():
            compile_into(folder, command)
    return folder / LIBRARY


def compile_command(torch):
    return [
        "g++", "-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "module.cpp",
        "-DNDEBUG", "-DUSE_DISTRIBUTED", "-isystem", str(torch / "include"),
        "-isystem", sysconfig.get_path("include"), f"-L{torch / 'lib'}",
        f"-Wl,-rpath,{torch / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python",
    ]  # fmt: skip


def compile_into(folder, command):
    if shutil.which("g++") is None:
        raise ImportError(
            "Simulated GPUs are built with g++, which is not on the PATH. Install it."
        )
    print("Building the simulated GPUs, which takes about a minute, once.", file=sys.stderr)
    partial = folder / "partial"
    done = subprocess.run([*command, "-o", partial], cwd=SOURCES, capture_output=True, text=True)
    if done.returncode:
        raise ImportError(
            "The simulated GPUs did not compile. They need g++ 12 or later, and Python's headers.\n"
            + done.stderr
        )
    partial.rename(folder / LIBRARY)
