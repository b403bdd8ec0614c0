"""Shared memory that has no name, so the kernel frees it when its last user is gone."""

import ctypes
import errno
import itertools
import mmap
import os
import resource
import tempfile
import weakref
from functools import cache
from typing import Any

import numpy as np

from nbdist import runtime

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
_MOST_SEGMENTS = 16384  # Linux allows a process 65,530 mappings


class _Segments:
    """Those that this worker has made."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.sizes: dict[int, int] = {}


def create(size: int) -> tuple[int, int, np.ndarray]:
    """A new segment's number, descriptor and bytes. Raises `OSError` if there is no room.

    The pages are reserved now, because running out of them later would be a SIGBUS.
    """
    made, limit = runtime.state(_Segments), os.environ.get("NBDIST_SHM_LIMIT")
    if limit and sum(list(made.sizes.values())) + size > int(limit):
        raise OSError(errno.ENOSPC, f"NBDIST_SHM_LIMIT is {limit} bytes")
    if len(made.sizes) >= _MOST_SEGMENTS:
        raise OSError(errno.ENOMEM, f"{_MOST_SEGMENTS} buffers are in use")
    fd = _nameless_file()
    try:
        _reserve(fd, size)
        memory = attach(fd, size)
    except BaseException:
        os.close(fd)
        raise
    number = next(made.numbers)
    made.sizes[number] = size
    weakref.finalize(memory, made.sizes.pop, number)
    return number, fd, memory


def has_spare_descriptors(fd: int) -> bool:
    """Whether keeping ``fd`` open leaves most descriptors to the user's code."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit == resource.RLIM_INFINITY or fd < limit // 2


def attach(fd: int, size: int, private: bool = False) -> np.ndarray:
    """Map a segment. A ``private`` mapping sees others' writes, but keeps its own to itself.

    Python's own `mmap` would hold a descriptor open for each mapping.
    """
    flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, 0)
    if address == ctypes.c_void_p(-1).value:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    memory = np.asarray(_Address(address, size))
    weakref.finalize(memory.base, _libc.munmap, address, size).atexit = False  # type: ignore[misc]
    return memory


class _Address:
    def __init__(self, address: int, size: int) -> None:
        self.address = address
        interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
        self.__array_interface__ = interface


def _address(memory: Any) -> int:
    return memory.base.address


def revert(memory: np.ndarray) -> None:
    """Drop what was written to a private mapping: those pages no longer follow the segment."""
    address = _address(memory)
    if not _pagemap_works() or _was_written(address, len(memory)):
        _libc.madvise(address, len(memory), mmap.MADV_DONTNEED)


def page_faults() -> int:
    """This process's, or 0 where they are not counted. A private mapping's first write is one."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


def _was_written(address: int, size: int) -> bool:
    """Ask the kernel, since faulting every page in again would cost as much as a copy."""
    pages = -(-size // mmap.PAGESIZE)
    entries = os.pread(_pagemap(), 8 * pages, address // mmap.PAGESIZE * 8)
    # Each entry's last byte holds "present", "swapped" and "belongs to a file", from the top.
    return any(flags & 0xC0 and not flags & 0x20 for flags in set(entries[7::8]))


@cache
def _pagemap() -> int:
    return os.open("/proc/self/pagemap", os.O_RDONLY)


@cache
def _pagemap_works() -> bool:
    try:
        _, fd, _ = create(mmap.PAGESIZE)
        memory = attach(fd, mmap.PAGESIZE, private=True)
        os.close(fd)
        address = _address(memory)
        clean = not memory[0] and not _was_written(address, 1)
        memory[0] = 1
        return clean and _was_written(address, 1)
    except OSError:
        return False


def _nameless_file() -> int:
    """Conda's Pythons lack `os.memfd_create`, even where the C library has it."""
    if hasattr(_libc, "memfd_create"):  # not subject to the size of /dev/shm
        if (fd := _libc.memfd_create(b"nbdist", _CLOSE_ON_EXEC)) < 0:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))
        return fd
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _reserve(fd: int, size: int) -> None:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(fd, 0, size)
        return
    while size > 0:
        size -= os.write(fd, bytes(min(size, 1 << 20)))
