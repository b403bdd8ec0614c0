"""One end of a connection: messages that hold tensors, over a socket and a transport."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from nbdist import comm
from nbdist.ps import wire
from nbdist.ps.pinned import download
from nbdist.ps.transports import Transport
from nbdist.rpc import serializer
from nbdist.rpc.connection import Connection


class Pipe:
    """Any thread may send, and one receives. Messages arrive whole and in order, or not at all."""

    def __init__(self, link: Connection, transport: Transport) -> None:
        self.link, self._transport = link, transport
        self._lock = threading.RLock()

    def send(self, header: tuple[Any, ...], body: Any) -> int:
        """Send ``header``, which is plain data, and ``body``. Returns the bytes of its tensors."""
        plain, tensors = serializer.split_message(body)
        if any(tensor.is_cuda for tensor in tensors):
            tensors = download(*tensors)
        specs = [wire.spec_of(tensor) for tensor in tensors]
        with comm.shield(), self._lock:
            note, fds = self._transport.pack(tensors)
            try:
                self.link.send((header, plain, specs, note), fds)
            finally:
                for fd in fds:
                    os.close(fd)
        return sum(tensor.nbytes for tensor in tensors)

    def receive(self) -> tuple[tuple[Any, ...], Callable[[], Any]]:
        """The next header, and a function that builds its body, which may fail by itself."""
        (header, plain, specs, note), fds = self.link.receive()
        try:
            tensors = self._transport.unpack(note, fds, specs)
        finally:
            for fd in fds:
                os.close(fd)
        return header, lambda: serializer.join(plain, tensors)

    def reserve(self, specs: Sequence[wire.Spec]) -> list[Tensor]:
        """See `Transport.reserve`."""
        with comm.shield(), self._lock:
            return self._transport.reserve(specs)

    def trim(self) -> None:
        with self._lock:
            self._transport.trim()

    def close(self) -> None:
        self.link.close()
        self._transport.close()
