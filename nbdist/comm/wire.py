"""One-way TCP connections between workers, opened by the sender when it first has something to say.

Connecting needs nothing of the receiver's main thread, nor of a group's other members.
"""

import contextlib
import hmac
import secrets
import selectors
import socket
import threading
import time

from nbdist.runtime.interrupts import Aborted
from nbdist.runtime.membership import World

_HELLO_BYTES = 64  # a digest of the stream's name, then the proof that the sender knows the secret
_HELLO_SECONDS = 30


class Listener:
    """Accepts connections in the background, and keeps them until their group asks."""

    def __init__(self, world: World) -> None:
        self._world = world
        family = socket.AF_INET6 if ":" in world.address else socket.AF_INET
        self._socket = socket.create_server((world.address, 0), family=family, backlog=1024)
        self._socket.setblocking(False)
        self._wake, self._waker = socket.socketpair()
        self._arrived: dict[bytes, socket.socket] = {}
        self._changed = threading.Condition()
        self._nonce = ""
        self._thread = threading.Thread(target=self._accept, name="nbdist-accept", daemon=True)
        self._thread.start()

    def begin_epoch(self) -> None:
        """Drop every connection of an earlier epoch, also those still on their way."""
        with self._changed:
            self._nonce = secrets.token_hex(16)
            self._drop_arrivals()
        self._world.announce(port=self._socket.getsockname()[1], nonce=self._nonce)

    def connect(self, stream: str, peer: str) -> socket.socket:
        card = self._world.card(peer)
        name = _digest(stream, self._world.name)
        try:
            connection = socket.create_connection((card["address"], card["port"]), _HELLO_SECONDS)
        except OSError as error:
            raise Aborted(f"Could not connect to {peer}: {error}") from None
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(name + self._proof(card["nonce"], name))
        connection.setblocking(False)
        return connection

    def take(self, stream: str, peer: str) -> socket.socket | None:
        with self._changed:
            return self._arrived.pop(_digest(stream, peer), None)

    def await_arrival(self, stream: str, peer: str, timeout: float) -> None:
        name = _digest(stream, peer)
        with self._changed:
            self._changed.wait_for(lambda: name in self._arrived, timeout)

    def close(self) -> None:
        self._waker.send(b"!")
        self._thread.join()
        self._drop_arrivals()
        for one in (self._socket, self._wake, self._waker):
            one.close()

    def _drop_arrivals(self) -> None:
        while self._arrived:
            self._arrived.popitem()[1].close()

    def _proof(self, nonce: str, name: bytes) -> bytes:
        return hmac.digest(self._world.secret, nonce.encode() + name, "sha256")

    def _accept(self) -> None:
        greeting: dict[socket.socket, tuple[bytearray, float]] = {}
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            selector.register(self._wake, selectors.EVENT_READ)
            while True:
                ready = {key.fileobj for key, _ in selector.select(1 if greeting else None)}
                if self._wake in ready:
                    break
                if self._socket in ready:
                    with contextlib.suppress(OSError):
                        connection = self._socket.accept()[0]
                        connection.setblocking(False)
                        greeting[connection] = bytearray(), time.monotonic() + _HELLO_SECONDS
                        selector.register(connection, selectors.EVENT_READ)
                for connection, (hello, deadline) in list(greeting.items()):
                    ended = connection in ready and _read_hello(connection, hello)
                    if ended or time.monotonic() > deadline:
                        selector.unregister(connection)
                        del greeting[connection]
                        self._admit(connection, bytes(hello))
        for connection in greeting:
            connection.close()

    def _admit(self, connection: socket.socket, hello: bytes) -> None:
        name, proof = hello[:32], hello[32:]
        with self._changed:
            genuine = hmac.compare_digest(proof, self._proof(self._nonce, name))
            if genuine and name not in self._arrived:
                self._arrived[name] = connection
                self._changed.notify_all()
            else:
                connection.close()


def _read_hello(connection: socket.socket, hello: bytearray) -> bool:
    """Read more of ``hello``; True once there is no more to come."""
    try:
        more = connection.recv(_HELLO_BYTES - len(hello))
    except BlockingIOError:
        return False
    except OSError:
        return True
    hello += more
    return not more or len(hello) == _HELLO_BYTES


def _digest(stream: str, sender: str) -> bytes:
    return hmac.digest(sender.encode(), stream.encode(), "sha256")
