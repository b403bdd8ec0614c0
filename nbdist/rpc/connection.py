"""Authenticated connections between workers. Nothing that a stranger sends is decoded.

The handshake is one message, so dialling waits for no thread of the other process. A listener
publishes a random token. The dialler sends a nonce, then a hello that is signed with a key made
from the cluster's secret, the token and the nonce. The listener accepts each nonce once.

Over TCP every later message is signed too, so the first answer proves the listener's identity. A
unix socket lies in the cluster's private folder: it needs no signatures, and can pass descriptors.
"""

import contextlib
import hmac
import marshal
import os
import secrets
import select
import selectors
import socket
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypedDict

from nbdist.rpc.framing import TAG_BYTES, IncomingFrame, OutgoingFrame

_HANDSHAKE_SECONDS = 30
_NONCE_BYTES = 32
_HEAD_BYTES = TAG_BYTES - 32  # of a tag, these sign the body's length, and the rest the body
_HUNG_UP = select.POLLHUP | select.POLLERR | getattr(select, "POLLRDHUP", 0)
# A DataLoader's forked workers must not keep a dead worker's sockets open.
_CLOSED_ON_FORK: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class Card(TypedDict):
    """How to reach a `Listener`, as JSON data. It holds no secret."""

    address: str
    port: int
    token: str
    file: str | None


class Connection:
    """Carries what `marshal` can write, in order. One thread may send while another receives.

    Both raise `OSError` once the peer is gone. The owner may use frames on ``socket`` instead.
    """

    def __init__(self, sock: socket.socket, key: bytes, dialled: bool) -> None:
        self.socket = sock
        self._out, self._in = (_sign(key, bytes([side])) for side in (dialled, not dialled))
        self._sent = self._received = 0
        self._local = sock.family == socket.AF_UNIX

    def send(self, message: Any, fds: Sequence[int] = ()) -> None:
        body, tag = marshal.dumps(message), b""
        if self._is_signed(self._sent):
            head = _sign_length(self._out, self._sent, len(body))
            tag = head + _sign(self._out, head + body)
        self._sent += 1
        frame = OutgoingFrame(tag, body, fds)
        while not frame.write(self.socket):
            pass

    def receive(self) -> tuple[Any, list[int]]:
        """The next message, and the descriptors that came with it, which the caller must close."""
        frame = IncomingFrame(self._check_length)
        while not frame.read(self.socket):
            pass
        if self._is_signed(self._received):
            tag = frame.tag or b""
            _verify(_sign(self._in, tag[:_HEAD_BYTES] + frame.body), tag[_HEAD_BYTES:])
        self._received += 1
        return marshal.loads(frame.body), frame.fds

    def readable(self, seconds: float) -> bool:
        """Wait for up to ``seconds`` until a message has begun to arrive, or the peer is gone."""
        return self._poll(select.POLLIN, seconds)

    def hung_up(self) -> bool:
        return self.socket.fileno() < 0 or self._poll(_HUNG_UP, 0)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def _poll(self, events: int, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self.socket, events)
        return bool(poller.poll(seconds * 1000))

    def _is_signed(self, number: int) -> bool:
        return number == 0 or not self._local

    def _check_length(self, tag: bytes, length: int) -> None:
        if self._is_signed(self._received):
            _verify(_sign_length(self._in, self._received, length), tag[:_HEAD_BYTES])


def dial(card: Card, secret: bytes, hello: Any, folder: Path | str | None = None) -> Connection:
    """Connect over TCP, or through the unix socket in ``folder``, and send ``hello``."""
    with contextlib.ExitStack() as undo:
        if folder is None:
            sock = socket.create_connection((card["address"], card["port"]), _HANDSHAKE_SECONDS)
            undo.callback(sock.close)
        else:
            sock = undo.enter_context(socket.socket(socket.AF_UNIX))
            with _unix_address(Path(folder, card["file"] or "")) as address:
                sock.connect(address)
        _configure(sock, None)
        nonce = secrets.token_bytes(_NONCE_BYTES)
        sock.sendall(nonce)
        connection = Connection(sock, _sign(secret, card["token"].encode() + nonce), dialled=True)
        connection.send(hello)
        undo.pop_all()
    return connection


class Listener:
    """Accepts in the background on ``address``, and on a unix socket in ``folder`` if given.

    ``admit(connection, hello)`` is called for each peer that knows ``secret``, and must be quick.
    """

    def __init__(
        self,
        address: str,
        secret: bytes,
        admit: Callable[[Connection, Any], None],
        folder: Path | str | None = None,
    ) -> None:
        self._address, self._secret, self._admit = address, secret, admit
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._sockets = [socket.create_server((address, 0), family=family, backlog=1024)]
        self._file = None if folder is None else f"{secrets.token_hex(6)}.sock"
        if folder is not None:
            with _unix_address(Path(folder, self._file or "")) as path:
                self._sockets.append(socket.create_server(path, family=socket.AF_UNIX))
        self._wake, self._waker = socket.socketpair()
        _CLOSED_ON_FORK.update(self._sockets)
        self._lock = threading.Lock()
        self.renew()
        self._thread = threading.Thread(target=self._accept, name="nbdist-accept", daemon=True)
        self._thread.start()

    @property
    def card(self) -> Card:
        port = self._sockets[0].getsockname()[1]
        return Card(address=self._address, port=port, token=self._token, file=self._file)

    def renew(self) -> None:
        """Change the `card`. From now on, nobody who dialled with an earlier one is admitted."""
        with self._lock:
            self._token = secrets.token_hex(16)
            self._nonces: set[bytes] = set()

    def close(self) -> None:
        self.renew()
        self._waker.send(b"!")
        self._thread.join()
        for sock in (*self._sockets, self._wake, self._waker):
            sock.close()

    def _accept(self) -> None:
        with selectors.DefaultSelector() as selector:
            for sock in (*self._sockets, self._wake):
                sock.setblocking(False)
                selector.register(sock, selectors.EVENT_READ, sock)
            while (ready := selector.select()[0][0].data) is not self._wake:
                with contextlib.suppress(OSError, RuntimeError):  # out of descriptors or threads
                    args = (ready.accept()[0], self._token)
                    threading.Thread(None, self._greet, "nbdist-greet", args, daemon=True).start()

    def _greet(self, sock: socket.socket, token: str) -> None:
        try:
            _configure(sock, _HANDSHAKE_SECONDS)
            nonce = b""
            while len(nonce) < _NONCE_BYTES and (more := sock.recv(_NONCE_BYTES - len(nonce))):
                nonce += more
            key = _sign(self._secret, token.encode() + nonce)
            connection = Connection(sock, key, dialled=False)
            hello, _ = connection.receive()
            sock.settimeout(None)
            with self._lock:
                if token != self._token or nonce in self._nonces:
                    raise PermissionError("the hello is out of date, or a replay")
                self._nonces.add(nonce)
                self._admit(connection, hello)
        except OSError:
            sock.close()


def _sign(key: bytes, data: bytes) -> bytes:
    return hmac.digest(key, data, "sha256")


def _sign_length(key: bytes, number: int, length: int) -> bytes:
    """Covers the message's number too, so that none can be repeated, dropped or reordered."""
    return _sign(key, b"%d %d" % (number, length))[:_HEAD_BYTES]


def _verify(expected: bytes, found: bytes) -> None:
    if not hmac.compare_digest(expected, found):
        raise PermissionError(
            "the other end does not know this cluster's secret, or a message was changed on its way"
        )


def _configure(sock: socket.socket, timeout: float | None) -> None:
    """Over TCP: send at once, and notice within about ten seconds that the other host is gone."""
    sock.settimeout(timeout)
    _CLOSED_ON_FORK.add(sock)
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        options = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3}
        for name, value in options.items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


@contextlib.contextmanager
def _unix_address(path: Path) -> Iterator[str]:
    """A name for ``path`` that fits a socket address, however deep its folder is."""
    if len(os.fsencode(path)) < 100:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def _close_inherited() -> None:
    for sock in list(_CLOSED_ON_FORK):
        sock.close()


os.register_at_fork(after_in_child=_close_inherited)
