"""The frame format of every socket between workers: a length, a 56-byte tag, and the body.

A frame keeps its progress, so the same code serves blocking and non-blocking sockets.
"""

import array
import socket
import struct
from collections.abc import Callable, Sequence
from typing import Any

TAG_BYTES = 56
MAX_FDS = 200
_HEADER = struct.Struct(f"<Q{TAG_BYTES}s")
_FDS_SPACE = socket.CMSG_SPACE(MAX_FDS * array.array("i").itemsize)
_FDS_TRUNCATED = int(socket.MSG_CTRUNC)


class OutgoingFrame:
    """``body`` is a flat buffer of bytes, and is not copied. Only unix sockets can pass ``fds``."""

    def __init__(self, tag: bytes, body: Any, fds: Sequence[int] = ()) -> None:
        self._left = [_HEADER.pack(len(body), tag), body]
        self._fds = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []

    def write(self, sock: socket.socket) -> bool:
        """Send more; True once all has gone. Raises `OSError` if the peer is gone."""
        try:
            _consume(self._left, sock.sendmsg(self._left, self._fds))
        except BlockingIOError:
            return False
        self._fds = []
        return not self._left


class IncomingFrame:
    """Reads into ``body``, or into a new buffer if that is None or an empty bytearray.

    ``check(tag, length)`` runs before anything is allocated. It raises to refuse the frame, and
    must do so if ``length`` is not that of a given ``body``. The tag is padded with zeros.
    """

    def __init__(self, check: Callable[[bytes, int], None], body: Any = None) -> None:
        self.body = bytearray() if body is None else body
        self.tag: bytes | None = None
        self.fds: list[int] = []
        """Descriptors that came with it, which the caller must close."""
        self._check, self._header = check, bytearray(_HEADER.size)
        self._left = [self._header, self.body]

    def read(self, sock: socket.socket) -> bool:
        """Receive more; True once all has come. Raises `OSError` if the peer is gone."""
        try:
            count, ancillary, flags, _ = sock.recvmsg_into(self._left, _FDS_SPACE)
        except BlockingIOError:
            return False
        if flags & _FDS_TRUNCATED:
            raise OSError("this process has too many open files to receive shared memory")
        if not count:
            raise ConnectionResetError("the connection was closed")
        for _, _, data in ancillary:
            self.fds += array.array("i", data)
        _consume(self._left, count)
        if self.tag is None and len(self._left) < 2:
            length, self.tag = _HEADER.unpack(self._header)
            self._check(self.tag, length)
            if length and isinstance(self.body, bytearray) and not self.body:
                self.body += bytes(length)
                self._left.append(self.body)
                return self.read(sock)
        return not self._left


def _consume(buffers: list[Any], count: int) -> None:
    """Drop the first ``count`` bytes of ``buffers``."""
    while buffers and count >= len(buffers[0]):
        count -= len(buffers.pop(0))
    if count:
        buffers[0] = memoryview(buffers[0])[count:]
