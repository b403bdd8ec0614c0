"""Shared memory in which the members of a communicator compare their calls, without waiting.

Each member writes its call before it reads the others', so of two members that disagree, at least
the later one sees it and launches nothing. Gloo would end the process, or return a wrong result.
Members on other hosts write nothing here, and are not compared.
"""

import mmap
import os
import struct
import threading
import zlib
from collections.abc import Iterable
from pathlib import Path

OPEN, PAUSED, CLOSED, DRAINED = 1, 2, 3, 4

_SLOTS = 256
_TEXT_BYTES = 84
# A hash of the epoch and the stream, the call's number on that stream, and its description.
_ENTRY = struct.Struct(f"<IQ{_TEXT_BYTES}s")
_KEY_BYTES = 12


def same(call: str, posted: str) -> bool:
    """Whether a peer's description is ``call``, as far as it fitted."""
    return call == posted or call.encode()[:_TEXT_BYTES].decode(errors="ignore") == posted


class CollectiveChecker:
    def __init__(self, path: Path, me: int, size: int, epoch: int) -> None:
        self._path, self._me, self._size = path, me, size
        length = size + _SLOTS * size * _ENTRY.size
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            os.pwrite(descriptor, b"\0", length)  # only ever grows it, unlike truncating
            self._memory = mmap.mmap(descriptor, length)
        finally:
            os.close(descriptor)
        self._fence = threading.Lock()
        self.resume(epoch)

    def resume(self, epoch: int) -> None:
        """Calls are numbered anew in each epoch, so those of earlier ones must not be found."""
        self._epoch = epoch
        self.set_state(OPEN)

    def unlink(self) -> None:
        """Remove the file, once every member has it open."""
        self._path.unlink(missing_ok=True)

    def set_state(self, state: int) -> None:
        with self._fence:
            self._memory[self._me] = state

    def states(self) -> bytes:
        """Each member's state; 0 for those on other hosts."""
        return self._memory[: self._size]

    def post(self, stream: str, number: int, call: str) -> None:
        code = zlib.crc32(stream.encode(), self._epoch)
        entry, start = _ENTRY.pack(code, number, call.encode()), self._start(code, number, self._me)
        self._memory[start : start + _KEY_BYTES] = bytes(_KEY_BYTES)
        with self._fence:  # the description is visible before the key that vouches for it
            self._memory[start + _KEY_BYTES : start + _ENTRY.size] = entry[_KEY_BYTES:]
        with self._fence:  # and the key before this member reads the others'
            self._memory[start : start + _KEY_BYTES] = entry[:_KEY_BYTES]

    def withdraw(self, stream: str, number: int) -> None:
        start = self._start(zlib.crc32(stream.encode(), self._epoch), number, self._me)
        self._memory[start : start + _KEY_BYTES] = bytes(_KEY_BYTES)

    def read(self, stream: str, number: int, members: Iterable[int]) -> dict[int, str]:
        """What those of ``members`` who have got there say their call ``number`` is."""
        code, calls = zlib.crc32(stream.encode(), self._epoch), {}
        for member in members:
            start = self._start(code, number, member)
            entry = _ENTRY.unpack_from(self._memory, start)
            if entry[:2] == (code, number) and entry == _ENTRY.unpack_from(self._memory, start):
                calls[member] = entry[2].rstrip(b"\0").decode(errors="ignore")
        return calls

    def _start(self, code: int, number: int, member: int) -> int:
        return self._size + ((code + number) % _SLOTS * self._size + member) * _ENTRY.size
