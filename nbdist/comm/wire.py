"""One-way TCP connections between workers, opened by the sender when it first has something to say.

Connecting needs nothing of the receiver's main thread, nor of a group's other members.
"""

import socket
import threading
from typing import cast

from nbdist.rpc.connection import Card, Connection, Listener, dial
from nbdist.runtime.interrupts import Aborted
from nbdist.runtime.membership import World


class ChannelSockets:
    """Dials other workers, and keeps the connections that arrive until their channel asks."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._arrived: dict[tuple[str, str], socket.socket] = {}
        self._changed = threading.Condition()
        self._listener = Listener(world.address, world.secret, self._admit)

    def begin_epoch(self) -> None:
        """Drop every connection of an earlier epoch, also those still on their way."""
        self._listener.renew()
        self._drop_arrivals()
        self._world.announce(**self._listener.card)

    def connect(self, stream: str, peer: str) -> socket.socket:
        card = cast(Card, self._world.card(peer))
        try:
            sock = dial(card, self._world.secret, (stream, self._world.name)).socket
        except OSError as error:
            raise Aborted(f"Could not connect to {peer}: {error}") from None
        sock.setblocking(False)
        return sock

    def take(self, stream: str, peer: str) -> socket.socket | None:
        with self._changed:
            return self._arrived.pop((stream, peer), None)

    def await_arrival(self, stream: str, peer: str, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: (stream, peer) in self._arrived, timeout)

    def close(self) -> None:
        self._listener.close()
        self._drop_arrivals()

    def _drop_arrivals(self) -> None:
        with self._changed:
            while self._arrived:
                self._arrived.popitem()[1].close()

    def _admit(self, connection: Connection, hello: tuple[str, str]) -> None:
        connection.socket.setblocking(False)
        with self._changed:
            self._arrived[hello] = connection.socket
            self._changed.notify_all()
