"""Compiles kernel.cc on first use, keeps it in the cache folder, and registers it with XLA."""

import ctypes
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
import zlib
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import jax

from jaxrl.process.machine import cache_folder

SOURCE = Path(__file__).with_name("kernel.cc")
CPU_INFO = Path("/proc/cpuinfo")
CALLS = "jaxrl_forward", "jaxrl_input_gradient", "jaxrl_kernel_gradient", "jaxrl_pack"
# Without the parameter, GCC leaves some sums unfused on AMD's CPUs, and a row's rounding would
# depend on its place in the batch.
FLAGS = (
    "-O3 -std=c++17 -march=native -ffp-contract=fast --param=avoid-fma-max-bits=0 "
    "-shared -fPIC -pthread -w"
)
COMPILERS = "g++", "clang++", "c++"
SECONDS = 300  # a build takes under ten


class BuildError(Exception):
    """The kernel cannot be built or opened. The message completes "Layers run on XLA, because"."""


@cache
def obstacle() -> str | None:
    """Makes the kernel's calls available to XLA, or says why that is not possible."""
    try:
        library = load(library_path())
    except BuildError as error:
        return str(error)
    for name in CALLS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    return None


def library_path() -> Path:
    """The library's file, named for all that a build depends on, so machines can share it."""
    cpu = CPU_INFO.read_text() if CPU_INFO.exists() else ""
    features = re.findall(r"^(?:flags|Features).*", cpu, re.MULTILINE)
    system = platform.machine(), features[:1], platform.libc_ver()
    key = repr(
        (SOURCE.read_bytes(), os.environ.get("CXX"), _flags(), metadata.version("jaxlib"), system)
    )
    return cache_folder() / "kernels" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"


def load(path: Path) -> ctypes.CDLL:
    """Opens the library, after building it if it is missing or damaged."""
    if damaged := path.is_file():
        with suppress(OSError):  # opening a file that is cut short would end the process
            if _receipt(path, path).exists():
                return ctypes.CDLL(str(path))
    try:
        _build(path, damaged)
        return ctypes.CDLL(str(path))
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(
            f"it cannot be built in {path.parent} ({error}). XDG_CACHE_HOME names another folder"
        ) from error


def _receipt(path: Path, content: Path) -> Path:
    """An empty file beside the library, whose name vouches for a build with this content."""
    return path.with_suffix(f".{zlib.crc32(content.read_bytes()):08x}")


def _flags() -> list[str]:
    return f"{FLAGS} {os.environ.get('JAXRL_KERNEL_FLAGS', '')}".split()


def _build(path: Path, replace: bool) -> None:
    named = shlex.split(os.environ.get("CXX", ""))
    compiler = named or [name for name in COMPILERS if shutil.which(name)][:1]
    if not (compiler and shutil.which(compiler[0])):
        missing = f"CXX names {named[0]}, which is" if named else "a C++ compiler is"
        raise BuildError(f"{missing} not installed. With g++ or clang++, training is faster")
    path.parent.mkdir(parents=True, exist_ok=True)
    # Other processes may build at the same time, and must never open half a file.
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        built = Path(scratch, path.name)
        command = [
            *compiler,
            *_flags(),
            f"-I{jax.ffi.include_dir()}",
            str(SOURCE),
            "-o",
            str(built),
        ]
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=SECONDS
        )
        if done.returncode:
            errors = re.findall(r".*error.*", done.stderr) or [f"status {done.returncode}"]
            raise BuildError(f"{compiler[0]} failed ({errors[0]}). CXX names another compiler")
        with built.open("rb") as file:
            os.fsync(file.fileno())
        _receipt(path, built).touch()
        if replace or not path.exists():  # over NFS, another node's copy must stay while it is open
            built.replace(path)
