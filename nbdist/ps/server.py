"""Hosts objects for other workers. Each caller has a thread, so its calls run in order."""

import contextlib
import json
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from nbdist import comm, runtime
from nbdist.ps.errors import ServerError
from nbdist.ps.pinned import enter_serving_stream
from nbdist.ps.pipe import Pipe
from nbdist.ps.transports import TRANSPORTS, Ends
from nbdist.ps.wire import Spec
from nbdist.rpc.connection import Connection, Listener

_DEPARTURE_SECONDS = 20  # TCP takes about ten to notice that a host is gone


@dataclass
class _Hosted:
    lock: threading.Lock = field(default_factory=threading.Lock)
    users: Counter["_Session"] = field(default_factory=Counter)
    value: Any = None


class _Server:
    """This worker's hosted objects, and the threads that wait in them."""

    def __init__(self) -> None:
        self.objects: dict[str, _Hosted] = {}
        self.lock = threading.Lock()
        self.ending = threading.Lock()  # so that one of the sessions that end together is the last
        self.world: comm.World | None = None  # that it listens in
        self.call = threading.local()  # the session and the epoch of the call that a thread runs
        self.conditions: list[threading.Condition] = []
        comm.on_abort(self._wake_all)

    def _wake_all(self) -> None:
        for condition in list(self.conditions):
            with condition:
                condition.notify_all()


def _server() -> _Server:
    return runtime.state(_Server)


def card_key(worker: str) -> str:
    """Where the store says how to reach a worker's server."""
    return f"nbdist/ps/card/{worker}"


def start_server() -> None:
    """Let other workers host objects here. It returns at once, and costs nothing while idle."""
    here = comm.world()
    with _server().lock:
        if _server().world is here:
            return
        _server().world = here
    listener = Listener(here.address, here.secret, partial(_start, _serve), here.private_dir)
    here.store.set(card_key(here.name), json.dumps(listener.card))


def caller() -> str:
    """In a hosted object's method: the name of the worker that called it."""
    return _server().call.session.caller


def reserve(specs: list[Spec]) -> list[Any]:
    """In a hosted object's method: `Transport.reserve`, for the tensors of its result."""
    return _server().call.session.pipe.reserve(specs)


def wait_for(condition: threading.Condition, ready: Callable[[], object]) -> None:
    """In a hosted object's method: ``condition.wait_for(ready)``, released by a recovery."""
    _server().conditions.append(condition)
    try:
        while not ready():
            if _server().call.epoch < comm.world().epoch + comm.aborted():
                raise comm.Aborted("The caller has stopped waiting.")
            condition.wait()
    finally:
        _server().conditions.remove(condition)


def result(future: Future[Any]) -> Any:
    """In a hosted object's method: ``future.result()``, released by a recovery."""
    condition = threading.Condition()

    def wake(_: object) -> None:
        with condition:
            condition.notify()

    future.add_done_callback(wake)
    with condition:
        wait_for(condition, future.done)
    return future.result()


def await_departure(keys: Collection[str], callers: Collection[str]) -> None:
    """Wait until the sessions in which dead ``callers`` used these objects have ended."""
    deadline = time.monotonic() + _DEPARTURE_SECONDS

    def remain() -> bool:
        with _server().lock:
            entries = [_server().objects.get(key, _Hosted()) for key in keys]
            return any(user.caller in callers for entry in entries for user in entry.users)

    while remain() and time.monotonic() < deadline:
        time.sleep(0.002)


def hosted() -> dict[str, Any]:
    """What this worker hosts, by key."""
    return {
        key: one.value for key, one in _server().objects.copy().items() if one.value is not None
    }


def _start(target: Callable[..., None], *args: Any) -> None:
    threading.Thread(target=target, args=args, name="nbdist-ps", daemon=True).start()


def _serve(link: Connection, hello: tuple[str, str, str]) -> None:
    name, transport, connection = hello
    try:
        link.send("welcome")
        session = _Session(name, Pipe(link, TRANSPORTS[transport](Ends(connection, 1, name))))
    except (OSError, RuntimeError):
        link.close()
        return
    _server().call.session = session
    enter_serving_stream()
    try:
        with contextlib.suppress(OSError):
            while True:
                session.answer(*session.pipe.receive())
    finally:
        session.end()


class _Session:
    def __init__(self, caller: str, pipe: Pipe) -> None:
        self.caller, self.pipe = caller, pipe

    def answer(self, header: tuple[Any, ...], body: Callable[[], Any]) -> None:
        """Run one request. Number 0 is a post: it is answered only if it fails."""
        number, _server().call.epoch, key, method = header
        reply = partial(self._reply, (number, _server().call.epoch, key))
        try:
            result = self._find(key, method)(*body())
        except BaseException as error:
            reply(None, error)
            return
        if isinstance(result, Future):
            result.add_done_callback(partial(_resolve, reply))
        else:
            reply(result, None)

    def end(self) -> None:
        """An object that loses its last user in this way has its ``orphaned()`` called first."""
        self.pipe.close()
        with _server().ending:
            entries = _server().objects.copy()
            try:
                for entry in entries.values():
                    if list(entry.users) == [self] and hasattr(entry.value, "orphaned"):
                        entry.value.orphaned()
            finally:
                for key, entry in entries.items():
                    while entry.users[self]:
                        self._close(key)

    def _reply(self, header: tuple[Any, ...], result: Any, error: BaseException | None) -> None:
        with contextlib.suppress(OSError):
            if error is None and header[0]:
                try:
                    self.pipe.send((*header, None), result)
                except Exception as unsendable:
                    error = unsendable
            if error is not None:
                text = "".join(traceback.format_exception(error))
                self.pipe.send((*header, (type(error).__name__, str(error), text)), None)

    def _find(self, key: str, method: str) -> Callable[..., Any]:
        if method in ("<open>", "<close>"):
            return partial(self._open if method == "<open>" else self._close, key)
        if method == "<sync>":
            return lambda: None
        entry = _server().objects.get(key)
        if entry is None or entry.value is None:
            raise ServerError(f"{comm.world().name} does not hold {key}.")
        return getattr(entry.value, method)

    def _open(self, key: str, factory: Callable[..., Any], args: tuple[Any, ...]) -> None:
        with _server().lock:
            entry = _server().objects.setdefault(key, _Hosted())
            entry.users[self] += 1
        with entry.lock:
            if entry.value is None:
                entry.value = factory(*args)

    def _close(self, key: str) -> None:
        with _server().lock:
            entry = _server().objects.get(key, _Hosted())
            entry.users -= Counter([self])
            value: Any = None if entry.users else _server().objects.pop(key, entry).value
        if hasattr(value, "close"):
            value.close()
        del entry, value
        self.pipe.trim()


def _resolve(reply: Callable[[Any, BaseException | None], None], future: Future[Any]) -> None:
    error = future.exception()
    reply(None if error else future.result(), error)
