"""The socket that carries a connection's headers, in order. Nothing is read from a stranger.

On one host it is a unix socket in the private folder, which can also pass shared memory. Between
hosts it is TCP: both ends prove that they know the cluster's key, and then sign every frame.
"""

import contextlib
import hmac
import marshal
import os
import secrets
import select
import socket
import struct
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

MAX_FDS = 200
_LENGTH = struct.Struct("<Q")
_HANDSHAKE_SECONDS = 30
_CUT_SHORT = int(socket.MSG_CTRUNC)
_HUNG_UP = select.POLLHUP | select.POLLERR | getattr(select, "POLLRDHUP", 0)
_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class Link:
    """One thread may send while another receives. Both raise `OSError` once the peer is gone."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._keys: tuple[bytes, bytes] | None = None
        self._sent = self._received = 0
        self.local = connection.family == socket.AF_UNIX
        if not self.local:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _keep_alive(connection)
        close_on_fork(connection)

    def authenticate(self, key: bytes, accepted: bool) -> None:
        """Raise `PermissionError` unless the peer has ``key`` too."""
        self._socket.settimeout(_HANDSHAKE_SECONDS)
        mine = secrets.token_bytes(32)
        self._socket.sendall(mine)
        theirs = bytes(self._read(32))
        nonces = mine + theirs if accepted else theirs + mine
        out, into = (_sign(key, bytes([side]) + nonces) for side in (accepted, not accepted))
        self._socket.sendall(_sign(out, b"proof"))
        if not hmac.compare_digest(self._read(32), _sign(into, b"proof")):
            raise PermissionError("the other end does not know this cluster's secret")
        self._keys = out, into
        self._socket.settimeout(None)

    def send(self, message: Any, fds: Sequence[int] = ()) -> None:
        body = marshal.dumps(message)
        head = _LENGTH.pack(len(body))
        if self._keys:
            self._sent += 1
            head += _sign(self._keys[0], _LENGTH.pack(self._sent) + head)
            body += _sign(self._keys[0], head + body)
        frame = head + body
        done = socket.send_fds(self._socket, [frame], fds) if fds else 0
        if done < len(frame):
            self._socket.sendall(memoryview(frame)[done:])

    def receive(self) -> tuple[Any, list[int]]:
        """The next message, and the descriptors that came with it, which the caller must close."""
        if self._keys:
            return marshal.loads(self._read_signed(self._keys[1])), []
        head, fds, flags, _ = socket.recv_fds(self._socket, _LENGTH.size, MAX_FDS)
        if flags & _CUT_SHORT:
            raise OSError("this process has too many open files to receive shared memory")
        head += self._read(_LENGTH.size - len(head))
        return marshal.loads(self._read(*_LENGTH.unpack(head))), fds

    def hung_up(self) -> bool:
        if self._socket.fileno() < 0:
            return True
        poller = select.poll()
        poller.register(self._socket, _HUNG_UP)
        return bool(poller.poll(0))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _read_signed(self, key: bytes) -> bytes:
        self._received += 1
        head = bytes(self._read(_LENGTH.size + 32))
        length = head[: _LENGTH.size]
        _verify(key, _LENGTH.pack(self._received) + length, head[_LENGTH.size :])
        rest = self._read(_LENGTH.unpack(length)[0] + 32)
        body = bytes(rest[:-32])
        _verify(key, head + body, rest[-32:])
        return body

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        missing = memoryview(data)
        while missing:
            count = self._socket.recv_into(missing)
            if not count:
                raise ConnectionResetError("the connection was closed")
            missing = missing[count:]
        return data


def _sign(key: bytes, data: bytes) -> bytes:
    return hmac.digest(key, data, "sha256")


def _verify(key: bytes, data: bytes, signature: bytes | bytearray) -> None:
    if not hmac.compare_digest(_sign(key, data), signature):
        raise PermissionError("a message was changed on its way")


def _keep_alive(connection: socket.socket) -> None:
    """Notice within about ten seconds that the other host is gone."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 4), ("TCP_KEEPINTVL", 2), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


@contextlib.contextmanager
def unix_address(path: Path) -> Iterator[str]:
    """A name for ``path`` that fits a socket address, however deep its folder is."""
    if len(os.fsencode(path)) < 100:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def close_on_fork(connection: socket.socket) -> None:
    """A `DataLoader`'s workers must not keep a dead worker's sockets open."""
    _sockets.add(connection)


def _close_inherited() -> None:
    for connection in list(_sockets):
        connection.close()


os.register_at_fork(after_in_child=_close_inherited)
