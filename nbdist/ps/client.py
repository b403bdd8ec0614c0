"""Calls to objects that other workers host."""

import contextlib
import itertools
import json
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from nbdist import comm, runtime
from nbdist.comm import meter, spans
from nbdist.plan import Device
from nbdist.ps import server, transports, wire
from nbdist.ps.errors import RemoteError, ServerError
from nbdist.ps.pipe import Pipe
from nbdist.ps.wire import Method
from nbdist.rpc.connection import dial
from nbdist.runtime.membership import poll

_CHECK_SECONDS = 0.5


class Tag(NamedTuple):
    """What the meter records about a transfer."""

    kind: str
    phase: str
    tensor: str


class _Clients:
    """This worker's connections, by worker and transport."""

    def __init__(self) -> None:
        self.connections: dict[tuple[str, str], _Connection] = {}
        self.lock = threading.RLock()
        comm.on_abort(self._release_all)

    def _release_all(self) -> None:
        message = "A call was abandoned: a worker failed, or the cell was interrupted."
        for connection in list(self.connections.values()):
            connection.release(lambda: comm.Aborted(message))


def host(
    device: Device, key: str, factory: Callable[..., Any], *args: Any, holds: str = ""
) -> "Handle":
    """Have ``device.worker`` build ``factory(*args)``, unless it already hosts ``key``.

    The object lasts until everyone who asked for it has closed their handle; then its ``close()``
    is called, if it has one. ``holds`` says what is lost if the worker dies. This does not wait:
    if the factory raises, so does the handle's first call.
    """
    handle = Handle(_connect(device.worker, holds), device, key, holds)
    handle.post("<open>", factory, args)
    return handle


def held_by(worker: str) -> str:
    """In words, what this worker has asked ``worker`` to hold. Thread-safe."""
    every = list(runtime.state(_Clients).connections.values())
    handles = [handle for one in every if one.worker == worker for handle in list(one.handles)]
    return "; ".join(dict.fromkeys(handle.holds for handle in handles if handle.holds))


class Handle:
    """A hosted object. Calls from one worker run in order, also across recoveries.

    Arguments and results are plain data and tensors, in tuples, lists and dicts; anything else is
    pickled. Tensors arrive on the CPU. Leave those sent alone until a later reply has come.
    """

    def __init__(self, connection: "_Connection", device: Device, key: str, holds: str) -> None:
        self.device, self.key, self.holds = device, key, holds
        self._connection, self._remote = connection, device.worker != connection.world.name
        self._ways: dict[tuple[Tag, bool, str | None], meter.Way] = {}
        connection.handles.append(self)

    def call(
        self, method: Method | str, *args: Any, sent: Tag | None = None, received: Tag | None = None
    ) -> "Reply":
        """Start a call. The tags meter the tensors in its arguments and in its result."""
        comm.check_aborted(f"A call to {self.device.worker}")
        self._connection.raise_posted(self.key)
        method = _name_of(method)
        reply = Reply(self, method, received)
        with spans.span("ps.call", method):
            size = self._connection.send(self.key, method, args, reply)
        if sent is not None:
            self.record(sent, size, outgoing=True)
        return reply

    def post(self, method: Method | str, *args: Any, sent: Tag | None = None) -> None:
        """Call without a reply. It is delivered even after an abort, so it can carry a commit.

        If the method raises, the handle's next call does.
        """
        method = _name_of(method)
        with spans.span("ps.call", method):
            size = self._connection.send(self.key, method, args, None)
        if sent is not None:
            self.record(sent, size, outgoing=True)

    def reserve(self, specs: list[wire.Spec]) -> list[Any]:
        """Tensors in the transport's own memory, if it has any, to fill and send as one message."""
        return self._connection.pipe.reserve(specs)

    def sync(self) -> "Reply":
        """Answered once the host has run everything that this worker sent before."""
        return self.call("<sync>")

    def record(
        self, tag: Tag, size: int, outgoing: bool, wait: float = 0.0, device: str | None = None
    ) -> None:
        """Meter ``size`` bytes sent to or received from the host, or from its ``device``."""
        if size and self._remote:
            key = tag, outgoing, device
            way = self._ways.get(key) or self._ways.setdefault(key, self._way(*key))
            meter.record(way, size, wait, receives=not outgoing)

    def _way(self, tag: Tag, outgoing: bool, device: str | None) -> meter.Way:
        here = comm.world()
        ends = [
            (here.name, here.devices[here.name]),
            (self.device.worker, device or self.device.device),
        ]
        (src, src_device), (dst, dst_device) = ends if outgoing else ends[::-1]
        op = "push" if outgoing else "pull"
        return meter.Way(tag.phase, tag.kind, tag.tensor, op, src, dst, src_device, dst_device)

    def close(self) -> None:
        """Give the object up. It does not wait, and works if the host is dead."""
        connection = self._connection
        if self in connection.handles:
            connection.handles.remove(self)
            connection.posted.pop(self.key, None)
            connection.pipe.trim()
            with contextlib.suppress(ServerError):
                # The answer tells this end which of the host's buffers it can unmap.
                connection.send(self.key, "<close>", (), Reply(self, "<close>", None))


class Reply:
    """The result of a call, once it has come."""

    def __init__(self, handle: Handle, method: str, tag: Tag | None) -> None:
        self._handle, self._method, self._tag = handle, method, tag
        self._pending = threading.Lock()
        self._pending.acquire()
        self._outcome: list[tuple[Any, BaseException | None]] = []

    def done(self) -> bool:
        return bool(self._outcome)

    def result(self, what: str | None = None) -> Any:
        """Wait for it. ``what`` describes the wait in the status table."""
        handle, started = self._handle, time.perf_counter()
        connection = handle._connection
        if not self._outcome:
            worker = handle.device.worker
            with (
                spans.span("ps.call.wait", self._method),
                comm.waiting(what or f"{self._method} on {worker}", [worker], served=True),
            ):
                while not self._outcome:
                    if not self._pending.acquire(timeout=_CHECK_SECONDS):
                        connection.check()
                        connection.raise_posted(handle.key)
        value, error = self._outcome[0]
        connection.raise_posted(handle.key)
        if error is not None:
            raise error
        if self._tag is not None:
            tag, self._tag = self._tag, None
            handle.record(tag, wire.nbytes(value), False, time.perf_counter() - started)
        return value

    def _finish(self, value: Any, error: BaseException | None) -> None:
        self._outcome.append((value, error))
        self._pending.release()


class _Connection:
    """It outlives recoveries: replies to calls that were abandoned are read, and dropped."""

    def __init__(self, worker: str, pipe: Pipe) -> None:
        self.worker, self.pipe, self.world = worker, pipe, comm.world()
        self.handles: list[Handle] = []
        self.posted: dict[str, tuple[int, BaseException]] = {}
        self.lost: str | None = None
        self._replies: dict[int, Reply] = {}
        self._numbers = itertools.count(1)
        threading.Thread(target=self._read, name="nbdist-ps-replies", daemon=True).start()

    def send(self, key: str, method: str, args: tuple[Any, ...], reply: Reply | None) -> int:
        number = 0
        if reply is not None:
            self._replies[number := next(self._numbers)] = reply
        try:
            if self.lost is None:
                return self.pipe.send((number, self.world.epoch, key, method), args)
        except OSError as error:
            self.lose(str(error))
        except BaseException:
            self._replies.pop(number, None)
            raise
        self._replies.pop(number, None)
        raise self._death()

    def raise_posted(self, key: str) -> None:
        epoch, error = self.posted.pop(key, (None, None))
        if error is not None and epoch == self.world.epoch:
            raise error

    def check(self) -> None:
        """The reader can't tell if the host died halfway through a tensor."""
        comm.check_aborted(f"A call to {self.worker}")
        if self.pipe.link.hung_up():
            self.lose("the connection was closed")

    def release(self, error: Callable[[], BaseException]) -> None:
        for number in list(self._replies):
            if (reply := self._replies.pop(number, None)) is not None:
                reply._finish(None, error())

    def lose(self, reason: str) -> None:
        if self.lost is None:
            self.lost = reason
            self.pipe.close()
        self.release(self._death)

    def _death(self) -> ServerError:
        return _death(self.worker, self.lost, held_by(self.worker))

    def _read(self) -> None:
        try:
            while True:
                self._deliver(*self.pipe.receive())
        except Exception as error:
            self.lose(str(error))

    def _deliver(self, header: tuple[Any, ...], body: Callable[[], Any]) -> None:
        number, epoch, key, failure = header
        value, error = None, None if failure is None else self._remote(*failure)
        if not number:
            if error is not None and self.posted.get(key, (None,))[0] != epoch:
                self.posted[key] = epoch, error
        elif (reply := self._replies.pop(number, None)) is not None:
            try:
                value = body()
            except Exception as unreadable:
                error = unreadable
            reply._finish(value, error)

    def _remote(self, kind: str, message: str, text: str) -> BaseException:
        if kind == "Aborted":
            return comm.Aborted(message)
        summary = f"{kind} on {self.worker}: {message}"
        return RemoteError(f"{summary}\n\nOn {self.worker}:\n{text}", self.worker, kind)


def _name_of(method: Method | str) -> str:
    return method if isinstance(method, str) else method.__name__


def _death(worker: str, reason: str | None, held: str) -> ServerError:
    return ServerError(
        f"{worker} has died or can't be reached ({reason}). "
        + (f"It held {held}. " if held else "")
        + "Replace it with %dist_restart, then build the model again or load a checkpoint."
    )


def _connect(worker: str, holds: str) -> _Connection:
    here, clients = comm.world(), runtime.state(_Clients)
    transport = transports.choose(here.same_host(worker))
    with clients.lock:
        known = clients.connections.get((worker, transport))
        if known is None or known.world is not here or known.pipe.link.hung_up():
            if worker == here.name:
                server.start_server()
            try:
                pipe = _dial(worker, transport)
            except OSError as error:
                raise _death(worker, str(error), holds) from error
            known = clients.connections[worker, transport] = _Connection(worker, pipe)
        return known


def _dial(worker: str, transport: str) -> Pipe:
    here, kind = comm.world(), transports.TRANSPORTS[transport]
    with comm.waiting(f"{worker} to start serving", [worker], served=True):
        poll(lambda: here.store.check([server.card_key(worker)]), f"Connecting to {worker}")
    card = json.loads(here.store.get(server.card_key(worker)))
    name, folder = uuid.uuid4().hex, here.private_dir if kind.needs_one_host else None
    link = dial(card, here.secret, (here.name, transport, name), folder)
    try:
        with comm.waiting(f"{worker} to accept a connection", [worker], served=True):
            poll(lambda: link.readable(_CHECK_SECONDS), f"Connecting to {worker}")
        link.receive()  # its signature proves that the server knows the secret
        return Pipe(link, kind(transports.Ends(name, 0, worker)))
    except BaseException:
        link.close()
        raise
