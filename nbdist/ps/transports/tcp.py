"""A TCP stream beside the connection, written from the tensors' memory and read into place."""

import contextlib
import json
import queue
import socket
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from nbdist import comm
from nbdist.ps.transports import buffers
from nbdist.ps.transports.base import Ends, Transport
from nbdist.ps.wire import Spec
from nbdist.rpc.connection import Connection, Listener, dial
from nbdist.runtime.membership import poll

_CONNECT_SECONDS = 60
# Signing this much with the header takes less time than waking the sending thread.
_IN_HEADER = 16 << 10
_PARTS_A_CALL = 512  # under IOV_MAX


class Tcp(Transport):
    """A thread sends, so one bucket leaves while the next is computed, updated or received."""

    def __init__(self, ends: Ends) -> None:
        super().__init__(ends)
        key = f"nbdist/ps/tcp/{ends.name}"
        self._link = _accept(key) if ends.side else _dial(key, ends.peer)
        self._pool = buffers.Pool(lambda size: buffers.Buffer(buffers.private(size), 0))
        self._outgoing: queue.SimpleQueue[list[Any] | None] = queue.SimpleQueue()
        threading.Thread(target=self._send_all, name="nbdist-ps-sends", daemon=True).start()

    def pack(self, tensors: Sequence[Tensor]) -> tuple[Any, list[int]]:
        """What is sent is the image of a buffer, so the receiver needs one read."""
        parts: list[Any] = []
        for tensor in tensors:
            parts.append(data := buffers.as_bytes(tensor).numpy())
            if padding := -len(data) % buffers.ALIGNMENT:
                parts.append(bytes(padding))
        if sum(map(len, parts)) <= _IN_HEADER:
            return b"".join(parts), []
        self._outgoing.put(parts)
        return None, []

    def unpack(self, note: Any, fds: list[int], specs: Sequence[Spec]) -> list[Tensor]:
        if not specs:
            return []
        offsets, size = buffers.lay_out(specs)
        memory = self._pool.take(size).memory
        left = memory[offsets[0] : size]
        if note is not None:
            left[:] = np.frombuffer(note, np.uint8)
        while note is None and len(left):
            if not (count := self._link.socket.recv_into(left.data, 0, socket.MSG_WAITALL)):
                raise ConnectionResetError("the connection was closed")
            left = left[count:]
        return buffers.lease(memory, specs, offsets)

    def trim(self) -> None:
        self._pool.trim()

    def close(self) -> None:
        self._link.close()
        self._pool.trim()
        self._outgoing.put(None)

    def _send_all(self) -> None:
        while (parts := self._outgoing.get()) is not None:
            with contextlib.suppress(OSError):  # the connection reports a dead peer
                _send(self._link.socket, parts)
            del parts


def _send(sock: socket.socket, parts: list[Any]) -> None:
    for start in range(0, len(parts), _PARTS_A_CALL):
        sent = sock.sendmsg(some := parts[start : start + _PARTS_A_CALL])
        for part in some:
            if sent < len(part):  # a signal has cut the call short
                sock.sendall(part[sent:])
            sent = max(sent - len(part), 0)


def _accept(key: str) -> Connection:
    here = comm.world()
    admitted: queue.SimpleQueue[Connection] = queue.SimpleQueue()
    listener = Listener(here.address, here.secret, lambda link, _: admitted.put(link))
    try:
        here.store.set(key, json.dumps(listener.card))
        link = admitted.get(timeout=_CONNECT_SECONDS)
    except queue.Empty:
        raise TimeoutError("the caller did not connect") from None
    finally:
        listener.close()
    link.send("welcome")
    return link


def _dial(key: str, peer: str) -> Connection:
    here, what = comm.world(), f"Connecting to {peer}"
    with comm.waiting(f"{peer} to accept a connection", [peer], served=True):
        poll(lambda: here.store.check([key]), what)
        link = dial(json.loads(here.store.get(key)), here.secret, None)
        try:
            poll(lambda: link.readable(0.5), what)
            link.receive()  # its signature proves that the peer knows the secret
        except BaseException:
            link.close()
            raise
    return link
