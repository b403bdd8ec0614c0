"""Talking to workers: requests, their replies and output, and who is alive."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import zmq

from nbdist.cluster.errors import ClusterError, WorkerError
from nbdist.cluster.launch import Launcher
from nbdist.cluster.output import Output
from nbdist.cluster.widgets import WidgetRelay
from nbdist.rpc.zmq_link import ZmqLink
from nbdist.worker import introspection, requests
from nbdist.worker.messages import Failure
from nbdist.worker.streams import STREAMS
from nbdist.worker.tasks import Tasks


@dataclass(eq=False)
class WorkerReply:
    """The answer to one request, once ``done``. A worker's death also ends its requests."""

    worker: str
    id: int
    is_task: bool
    output: Output | None = None
    done: bool = False
    value: Any = None
    failure: Failure | None = None
    arrived: float = 0.0


@dataclass
class Peer:
    """What the notebook knows of one worker process."""

    name: str
    address: bytes | None = None  # None until it is ready
    pid: int | None = None
    death: Failure | None = None
    died: float = 0.0
    aftermath: str | None = None  # what its death has done to the jobs, once that is known
    pending: dict[int, WorkerReply] = field(default_factory=dict)
    last_output: Output | None = None  # for threads that print after their cell has ended
    offsets: dict[str, int] = field(default_factory=lambda: dict.fromkeys(STREAMS, 0))

    @property
    def busy(self) -> bool:
        return any(reply.is_task for reply in list(self.pending.values()))

    def error(self) -> WorkerError:
        assert self.death is not None
        text = f"{self.death.traceback} {self.aftermath or ''}".rstrip()
        return WorkerError(text, self.name, "Died", self.death.message)


class Hub:
    """Every change of state is made under ``lock``, and announced through ``changed``."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.names = tuple(launcher.assignment.devices)
        self.trainers = tuple(name for name in self.names if name.startswith("trainer"))
        # Entering a Condition runs Python code, where the stop button could leave it locked.
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.peers: dict[str, Peer] = {}
        self.closing = self.closed = False
        self.pauses = 0  # goes up when a worker pauses at a boundary
        self._by_address: dict[bytes | None, Peer] = {}
        self._ids = itertools.count(1)
        self._unshown: set[Output] = set()
        self._widgets = WidgetRelay(self._to_widget)
        self._link = ZmqLink(zmq.ROUTER, self._receive, self._tick)
        try:
            launcher.open(self._link.socket, self._on_exit)
        except BaseException:
            self._link.close()
            raise
        self._link.start()

    def start(self, name: str, epoch: int = 0) -> None:
        """Launch a worker, or the replacement of a dead one."""
        with self.lock:
            self.peers[name] = Peer(name)
        self.launcher.start(name, epoch)

    def wait(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait until ``condition()``, which is called under the lock. False on a timeout."""
        with self.lock:
            met = self.changed.wait_for(lambda: condition() or self.closed, timeout)
            if met and self.closed and not condition():
                raise ClusterError("The cluster has been shut down. Start one with %dist_init.")
            return bool(met)

    def notify(self) -> None:
        with self.lock:
            self.changed.notify_all()

    def dead(self) -> list[Peer]:
        """The dead workers, the first to die first."""
        return sorted((p for p in self.peers.values() if p.death), key=lambda peer: peer.died)

    def alive(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.peers[name].address and not self.peers[name].death]

    def new_id(self) -> int:
        return next(self._ids)

    def request(
        self,
        worker: str,
        kind: str,
        function: Callable[..., Any],
        *args: Any,
        output: Output | None = None,
        id: int | None = None,
    ) -> WorkerReply:
        """Send a request of one of the kinds in `nbdist.worker.messages` to a ready worker.

        Requests to different workers may share an ``id`` from `new_id`.
        """
        reply = WorkerReply(worker, id or self.new_id(), kind == "task", output)
        with self.lock:
            peer = self.peers[worker]
            if peer.death:
                reply.done, reply.failure, reply.arrived = True, peer.death, peer.died
            else:
                self._link.send((kind, reply.id, function, args), peer.address)
                peer.pending[reply.id] = reply
        return reply

    def poll(
        self,
        workers: Iterable[str],
        kind: str,
        function: Callable[..., Any],
        *args: Any,
        timeout: float,
    ) -> dict[str, Any]:
        """The answers of those workers that give one in time."""
        replies = [self.request(name, kind, function, *args) for name in self.alive(workers)]
        self.wait(lambda: all(reply.done for reply in replies), timeout)
        return {r.worker: r.value for r in replies if r.done and r.failure is None}

    def explain_deaths(self) -> None:
        """Add what is lost and what is kept to each dead worker's error."""
        for peer in self.dead():
            if peer.address and peer.aftermath is None and not self.closing:
                peer.aftermath = self.aftermath(peer.name)

    def aftermath(self, worker: str) -> str | None:
        """What the death of ``worker`` has done to the jobs. This asks a trainer."""
        witness = self.alive(self.trainers)[:1]
        answers = self.poll(witness, "ask", requests.aftermath, worker, timeout=1)
        return next(iter(answers.values()), None)

    def ping(self, workers: Iterable[str]) -> list[WorkerReply]:
        """A worker answers at once, unless it is frozen or in a call that holds the GIL."""
        return [self.request(name, "control", Tasks.blocked) for name in self.alive(workers)]

    def show(self, output: Output, work: Callable[[], object]) -> None:
        """Change ``output`` on the one thread that may, and wait until that has been shown."""
        done = []

        def on_link() -> None:
            try:
                work()
                output.flush()
            finally:
                done.append(True)
                self.notify()

        self._link.soon(on_link)
        self.wait(lambda: done or self.closed)

    def close(self) -> None:
        """Ask the workers to leave, end those that don't, and free everything."""
        self.closing = True
        leaving = self.alive(self.names)
        for name in leaving:
            self.request(name, "control", Tasks.leave)
            if self.peers[name].busy:
                self.request(name, "ask", requests.abort)
        try:
            self.wait(lambda: not self.alive(leaving), 2)
        finally:
            with self.lock:
                self.closed = True
                self.changed.notify_all()
            self.launcher.close()
            self._link.close()

    def _receive(self, message: tuple[Any, ...], sender: bytes | None) -> None:
        kind, *body = message
        if kind == "ready":
            with self.lock:
                joined = self._by_address[sender] = self.peers[body[0]]
                joined.address, joined.pid = sender, body[1]
                joined.offsets = body[2]
                self.changed.notify_all()
        elif (peer := self._by_address.get(sender)) is None:
            return
        elif kind == "output":
            self._on_output(peer, *body)
        elif kind == "reply":
            self._finish(peer, *body)
        elif kind == "paused":
            self.pauses += 1
            self.notify()

    def _on_output(self, peer: Peer, id: int, kind: str, content: Any) -> None:
        if kind == "comm":
            self._widgets.from_worker(peer.name, *content)
            return
        if kind == "stream":
            *content, peer.offsets[content[0]] = content
        with self.lock:
            reply = peer.pending.get(id)
        if output := (reply and reply.output) or peer.last_output:
            output.add(peer.name, kind, content)
            self._unshown.add(output)
            if kind == "input":
                self.notify()

    def _finish(self, peer: Peer, id: int, value: Any, failure: Failure | None) -> None:
        with self.lock:
            reply = peer.pending[id]
        try:
            if reply.output is not None:
                reply.output.finish(peer.name)
                self._unshown.add(reply.output)
                if reply.output.lasting:
                    peer.last_output = reply.output
        finally:
            with self.lock:
                del peer.pending[id]
                reply.value, reply.failure, reply.arrived = value, failure, time.monotonic()
                reply.done = True
                self.changed.notify_all()

    def _on_exit(self, name: str, cause: str) -> None:
        self._link.soon(lambda: self._lose(name, cause))

    def _lose(self, name: str, cause: str) -> None:
        peer = self.peers[name]
        if peer.death:
            return
        self._by_address.pop(peer.address, None)
        unsent = {s: self.launcher.unsent_output(name, s, peer.offsets[s]) for s in STREAMS}
        if peer.address is None:
            log = "".join(piece for piece in unsent["stderr"] if isinstance(piece, str))
            text = f"{name} failed to start: it {cause}.\n{log[-4000:]}".rstrip()
        else:
            text = f"{name} died: it {cause}. %dist_restart replaces it; the others keep their "
            text += "variables."
            with self.lock:
                task = max((id for id, r in peer.pending.items() if r.output), default=0)
            for stream, pieces in unsent.items() if task else ():
                self._on_output(peer, task, "stream", (stream, pieces, 0))
        with self.lock:
            peer.death, peer.died = Failure("Died", cause, text), time.monotonic()
            for id in list(peer.pending):
                self._finish(peer, id, None, peer.death)
            self.changed.notify_all()

    def _tick(self) -> float | None:
        for output in list(self._unshown):
            self._unshown.discard(output)
            if output.show_due():
                self._unshown.add(output)
        return 0.05 if self._unshown else None

    def _to_widget(self, worker: str, message: dict[str, Any]) -> None:
        if self.alive([worker]) and not self.closed:
            self.request(worker, "post", introspection.to_widget, message)
