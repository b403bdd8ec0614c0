"""Runs a group's operations over sockets, in order.

An operation is a generator of rounds; a round is some messages to send and some to receive.
Whoever waits for an operation moves its bytes, so a small one never changes threads. What nobody
is waiting for yet goes to the channel's own thread, and overlaps with compute.
"""

import contextlib
import os
import queue
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from nbdist.comm import meter
from nbdist.comm.wire import ChannelSockets
from nbdist.rpc.framing import TAG_BYTES, IncomingFrame, OutgoingFrame
from nbdist.runtime import state
from nbdist.runtime.interrupts import Aborted, Mismatch, abort_descriptor, check_aborted, shield
from nbdist.runtime.membership import world
from nbdist.runtime.waits import Describe, blocked_on

# Sends and receives by member. An empty bytearray takes a message of any length.
Round = tuple[Sequence[tuple[int, Any]], Sequence[tuple[int, Any]]]

# A message of this size fits in the sockets' buffers, so it needs no thread to receive it.
_BUFFERED_BYTES = 48 * 1024
# Waking from sleep takes longer than many waits for a peer that has a core of its own.
_SPIN_SECONDS = 0.001


class _Channels(dict[str, "Channel"]):
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.sockets: ChannelSockets | None = None


def named(stream: str, members: Sequence[str]) -> "Channel":
    """This epoch's channel for ``stream``."""
    known = state(_Channels)
    if (found := known.get(stream)) is None:
        with known.lock:
            check_aborted("A collective")
            world().check_alive(members)
            assert known.sockets is not None
            found = known.setdefault(stream, Channel(known.sockets, stream, members))
    return found


def begin_epoch() -> None:
    """Close every channel, and listen anew. If there are any, call this only while aborted."""
    known = _close_all()
    known.sockets = known.sockets or ChannelSockets(world())
    known.sockets.begin_epoch()


def stop() -> None:
    known = _close_all()
    if known.sockets is not None:
        known.sockets.close()
    known.sockets = None


def _close_all() -> _Channels:
    known = state(_Channels)
    with known.lock:
        while known:
            known.popitem()[1].close()
    return known


class ChannelWork:
    """The `Work` of a `Channel`.

    Whoever waits for it calls ``meanwhile`` before each sleep, and sleeps at most that long.
    """

    def __init__(
        self,
        channel: "Channel",
        signature: str,
        rounds: Iterator[Round],
        describe: Describe,
        entry: meter.Entry | None = None,
        meanwhile: Callable[[], float] | None = None,
    ) -> None:
        self.channel, self.signature, self.rounds = channel, signature, rounds
        self.describe, self.entry, self.meanwhile = describe, entry, meanwhile
        self.sends: list[tuple[int, OutgoingFrame]] = []
        self.recvs: list[tuple[int, IncomingFrame]] = []
        self.ended = False
        self.error: BaseException | None = None
        self.running = threading.Lock()
        self.running.acquire()

    def wait(self) -> None:
        if not self.ended:
            began = time.perf_counter()
            with blocked_on(self.describe):
                self.channel.complete(self)
            if self.entry is not None and self.error is None:
                meter.waited(self.entry, time.perf_counter() - began)
        if self.error is not None:
            raise self.error

    def done(self) -> bool:
        if not self.ended:
            self.channel.nudge()
        return self.ended


class Channel:
    """The connections of one group in one epoch. After an error, every operation fails."""

    def __init__(self, sockets: ChannelSockets, stream: str, members: Sequence[str]) -> None:
        self._sockets, self._stream, self._members = sockets, stream, members
        self._out: dict[int, socket.socket] = {}
        self._in: dict[int, socket.socket] = {}
        self._pending: deque[ChannelWork] = deque()
        self._driver = threading.Lock()
        self._kicks: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self._failure: BaseException | None = None
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._spin = _SPIN_SECONDS if len(world().trainers) <= (cores or 1) else 0

    def submit(self, operation: ChannelWork, last_bytes: int | None) -> ChannelWork:
        """Start ``operation``. ``last_bytes`` is what it receives, if it has a single round."""
        self._pending.append(operation)
        small = last_bytes is not None and last_bytes <= _BUFFERED_BYTES
        first = small and len(self._pending) == 1 and self._drive(operation, _SEND)
        if not first or operation.sends:
            self._kick()
        return operation

    def run(self, operation: ChannelWork) -> None:
        """Start ``operation`` and wait for it."""
        self._pending.append(operation)
        operation.wait()

    def complete(self, operation: ChannelWork) -> None:
        while not operation.ended and not self._drive(operation, _BLOCK):
            self._kick()
            if operation.running.acquire(timeout=0.25):
                operation.running.release()
            elif not operation.ended:
                check_aborted(operation.signature)

    def nudge(self) -> None:
        self._drive(None, _TRY)

    def close(self) -> None:
        """Call this only while aborted, so that no thread stays in a wait."""
        self._failure = replaced = Aborted("The group was replaced after a failure.")
        if self._thread is not None:
            self._kicks.put(False)
            self._thread.join(5)
        # An interrupt may have left the lock held by nobody, so don't insist on it.
        locked = self._driver.acquire(timeout=0.5)
        self._fail(replaced)
        for connection in (*self._out.values(), *self._in.values()):
            connection.close()
        if locked:
            self._driver.release()

    def _kick(self) -> None:
        if self._failure is not None:
            self._drive(None, _TRY)
            return
        if self._thread is None:
            with shield(), self._starting:  # an interrupt would leave a thread that nobody stops
                if self._thread is None:
                    thread = threading.Thread(target=self._serve, name="nbdist-comm", daemon=True)
                    thread.start()
                    self._thread = thread
        self._kicks.put(True)

    def _serve(self) -> None:
        # Only in this mode may any tensor be updated in place, whatever mode it was made in.
        with torch.inference_mode():
            while self._kicks.get():
                while self._pending and self._failure is None:
                    self._drive(None, _BLOCK, patience=0.25)

    def _drive(self, until: ChannelWork | None, mode: int, patience: float = 0) -> bool:
        """Move the pending operations along, unless another thread does. Errors go to them."""
        if not self._driver.acquire(timeout=patience):
            return False
        try:
            if self._failure is not None:
                self._fail(self._failure)
            while self._pending and not (until is not None and until.ended):
                operation = self._pending[0]
                check_aborted(operation.signature)
                if self._advance(operation, receive=mode != _SEND):
                    if operation.entry is not None:
                        meter.add(operation.entry)
                    self._end(self._pending.popleft(), None)
                elif mode == _BLOCK:
                    self._sleep(operation, self._spin if until is not None else 0)
                else:
                    break
        except Exception as error:
            self._fail(error)
        except BaseException:  # an interrupt, perhaps in the middle of a message
            self._fail(Aborted("An earlier operation of this group was interrupted."))
            raise
        finally:
            self._driver.release()
        return True

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        if isinstance(error, Mismatch):  # the others must not wait for us, even if it is caught
            for connection in self._out.values():
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_WR)
        while self._pending:
            self._end(self._pending.popleft(), error)

    @staticmethod
    def _end(operation: ChannelWork, error: BaseException | None) -> None:
        operation.rounds = _NO_ROUNDS
        operation.sends, operation.recvs = [], []
        operation.error, operation.ended = error, True
        operation.running.release()

    def _advance(self, operation: ChannelWork, receive: bool) -> bool:
        """Do what can be done without blocking; True once ``operation`` is complete."""
        while True:
            if not operation.sends and not operation.recvs:
                upcoming = next(operation.rounds, None)
                if upcoming is None:
                    return True
                # Each frame's tag describes the call, which both ends must share.
                tag = operation.signature.encode()[:TAG_BYTES].ljust(TAG_BYTES, b"\0")
                operation.sends = [(i, OutgoingFrame(tag, body)) for i, body in upcoming[0]]
                operation.recvs = [
                    (i, IncomingFrame(partial(self._check, i, tag, body), body))
                    for i, body in upcoming[1]
                ]
            if operation.sends:
                operation.sends = [send for send in operation.sends if not self._send(*send)]
            if operation.recvs and receive:
                operation.recvs = [recv for recv in operation.recvs if not self._recv(*recv)]
            if operation.sends or operation.recvs:
                return False

    def _send(self, member: int, frame: OutgoingFrame) -> bool:
        if member not in self._out:
            self._out[member] = self._sockets.connect(self._stream, self._members[member])
        try:
            return frame.write(self._out[member])
        except OSError:
            raise self._lost(member) from None

    def _recv(self, member: int, frame: IncomingFrame) -> bool:
        if member not in self._in:
            connection = self._sockets.take(self._stream, self._members[member])
            if connection is None:
                return False
            self._in[member] = connection
        try:
            return frame.read(self._in[member])
        except OSError:
            raise self._lost(member) from None

    def _check(self, member: int, tag: bytes, body: Any, their_tag: bytes, length: int) -> None:
        if their_tag == tag and (length == len(body) or isinstance(body, bytearray)):
            return
        ours, theirs = (one.rstrip(b"\0").decode(errors="replace") for one in (tag, their_tag))
        if theirs != ours:
            raise Mismatch(f"{self._members[member]} called {theirs}, and this worker {ours}.")
        raise Mismatch(
            f"In {ours}, {self._members[member]} sent {length} bytes where this worker "
            f"expected {len(body)}."
        )

    def _lost(self, member: int) -> Aborted:
        return Aborted(f"The connection to {self._members[member]} was lost.")

    def _sleep(self, operation: ChannelWork, spin: float) -> None:
        """Return when there may be something to do."""
        poller, unconnected = select.poll(), None
        poller.register(abort_descriptor(), select.POLLIN)
        for member, _ in operation.sends:
            poller.register(self._out[member], select.POLLOUT)
        for member, _ in operation.recvs:
            if member in self._in:
                poller.register(self._in[member], select.POLLIN)
            else:
                unconnected = self._members[member]
        if unconnected is not None:
            if not poller.poll(0):
                alone = len(operation.sends) + len(operation.recvs) == 1
                seconds = min(0.05 if alone else 0.005, _longest_sleep(operation))
                self._sockets.await_arrival(self._stream, unconnected, seconds)
            return
        deadline = time.perf_counter() + spin
        while time.perf_counter() < deadline:
            if poller.poll(0):
                return
            os.sched_yield()
        poller.poll(1000 * _longest_sleep(operation))


def _longest_sleep(operation: ChannelWork) -> float:
    """Python runs signal handlers only between calls, so it is never long."""
    return 0.25 if operation.meanwhile is None else operation.meanwhile()


_SEND, _TRY, _BLOCK = range(3)
_NO_ROUNDS: Iterator[Round] = iter(())
