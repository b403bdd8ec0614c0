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
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch

from nbdist.comm import meter
from nbdist.comm.wire import Listener
from nbdist.runtime.deadlock import Wait
from nbdist.runtime.interrupts import ABORT_FD, Aborted, Mismatch, check_aborted
from nbdist.runtime.membership import world
from nbdist.runtime.waits import blocked_on

# Sends and receives by member. An empty bytearray takes a message of any length.
Round = tuple[Sequence[tuple[int, Any]], Sequence[tuple[int, Any]]]

# Every message starts with its length and a description of the call, which both ends must share.
_HEADER = struct.Struct("<Q56s")
# A message of this size fits in the sockets' buffers, so it needs no thread to receive it.
_BUFFERED_BYTES = 48 * 1024
# Waking from sleep takes longer than many waits for a peer that has a core of its own.
_SPIN_SECONDS = 0.001


class Work(Protocol):
    """An operation in progress. Leave its tensors alone until `wait` has returned."""

    def wait(self) -> None:
        """Block until it is complete; on NCCL, make the current stream wait instead."""

    def done(self) -> bool:
        """Whether it is complete, so that `wait` holds up neither the host nor the GPU."""


class Finished:
    """The `Work` of an operation that had nothing to wait for."""

    def wait(self) -> None:
        pass

    def done(self) -> bool:
        return True


class Operation:
    """The `Work` of a `Channel`."""

    def __init__(
        self,
        channel: "Channel",
        signature: str,
        rounds: Iterator[Round],
        describe: Callable[[], Sequence[Wait]],
        entry: meter.Entry | None = None,
        then: Callable[[], object] | None = None,
    ) -> None:
        self.channel, self.signature, self.rounds = channel, signature, rounds
        self.describe, self.entry, self.then = describe, entry, then
        self.sends: list[list[Any]] = []  # member, buffers left
        self.recvs: list[list[Any]] = []  # member, buffers left, header if unchecked, body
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
        if self.then is not None:
            then, self.then = self.then, None
            then()

    def done(self) -> bool:
        if not self.ended:
            self.channel.nudge()
        return self.ended


class Channel:
    """The connections of one group in one epoch. After an error, every operation fails."""

    def __init__(self, listener: Listener, stream: str, members: Sequence[str]) -> None:
        self._listener, self._stream, self._members = listener, stream, members
        self._out: dict[int, socket.socket] = {}
        self._in: dict[int, socket.socket] = {}
        self._pending: deque[Operation] = deque()
        self._driver = threading.Lock()
        self._kicks: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self._failure: BaseException | None = None
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._spin = _SPIN_SECONDS if len(world().trainers) <= (cores or 1) else 0

    def submit(self, operation: Operation, last_bytes: int | None) -> Operation:
        """Start ``operation``. ``last_bytes`` is what it receives, if it has a single round."""
        self._pending.append(operation)
        small = last_bytes is not None and last_bytes <= _BUFFERED_BYTES
        first = small and len(self._pending) == 1 and self._drive(operation, _SEND)
        if not first or operation.sends:
            self._kick()
        return operation

    def run(self, operation: Operation) -> None:
        """Start ``operation`` and wait for it."""
        self._pending.append(operation)
        operation.wait()

    def complete(self, operation: Operation) -> None:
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
            with self._starting:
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

    def _drive(self, until: Operation | None, mode: int, patience: float = 0) -> bool:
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
    def _end(operation: Operation, error: BaseException | None) -> None:
        operation.rounds = _NO_ROUNDS
        operation.sends, operation.recvs = [], []
        operation.error, operation.ended = error, True
        operation.running.release()

    def _advance(self, operation: Operation, receive: bool) -> bool:
        """Do what can be done without blocking; True once ``operation`` is complete."""
        while True:
            if not operation.sends and not operation.recvs:
                upcoming = next(operation.rounds, None)
                if upcoming is None:
                    return True
                signature = operation.signature.encode()
                for member, body in upcoming[0]:
                    operation.sends.append([member, [_HEADER.pack(len(body), signature), body]])
                for member, body in upcoming[1]:
                    header = bytearray(_HEADER.size)
                    operation.recvs.append([member, [header, body], header, body])
            if operation.sends:
                operation.sends = [send for send in operation.sends if not self._send(send)]
            if operation.recvs and receive:
                signature_text = operation.signature
                operation.recvs = [r for r in operation.recvs if not self._recv(r, signature_text)]
            if operation.sends or operation.recvs:
                return False

    def _send(self, send: list[Any]) -> bool:
        member, buffers = send
        if member not in self._out:
            self._out[member] = self._listener.connect(self._stream, self._members[member])
        try:
            _consume(buffers, os.writev(self._out[member].fileno(), buffers))
        except BlockingIOError:
            return False
        except OSError:
            raise self._lost(member) from None
        return not buffers

    def _recv(self, recv: list[Any], signature: str) -> bool:
        member, buffers, header, body = recv
        if member not in self._in:
            connection = self._listener.take(self._stream, self._members[member])
            if connection is None:
                return False
            self._in[member] = connection
        try:
            count = os.readv(self._in[member].fileno(), buffers)
        except BlockingIOError:
            return False
        except OSError:
            count = 0
        if not count:
            raise self._lost(member)
        _consume(buffers, count)
        if header is None or len(buffers) == 2:
            return not buffers
        recv[2] = None
        length, theirs = _HEADER.unpack(header)
        any_length = isinstance(body, bytearray)
        if theirs.rstrip(b"\0") != signature.encode()[:56]:
            called = theirs.rstrip(b"\0").decode(errors="replace")
            raise Mismatch(f"{self._members[member]} called {called}, and this worker {signature}.")
        if any_length and length:
            body += bytes(length)
            buffers.append(body)
            return self._recv(recv, signature)
        if length != len(body):
            raise Mismatch(
                f"In {signature}, {self._members[member]} sent {length} bytes where this worker "
                f"expected {len(body)}."
            )
        return not buffers

    def _lost(self, member: int) -> Aborted:
        return Aborted(f"The connection to {self._members[member]} was lost.")

    def _sleep(self, operation: Operation, spin: float) -> None:
        """Return when there may be something to do."""
        poller, unconnected = select.poll(), None
        poller.register(ABORT_FD, select.POLLIN)
        for member, _ in operation.sends:
            poller.register(self._out[member], select.POLLOUT)
        for member, *_ in operation.recvs:
            if member in self._in:
                poller.register(self._in[member], select.POLLIN)
            else:
                unconnected = self._members[member]
        if unconnected is not None:
            if not poller.poll(0):
                alone = len(operation.sends) + len(operation.recvs) == 1
                self._listener.await_arrival(self._stream, unconnected, 0.05 if alone else 0.005)
            return
        deadline = time.perf_counter() + spin
        while time.perf_counter() < deadline:
            if poller.poll(0):
                return
            os.sched_yield()
        poller.poll(250)  # Python runs signal handlers only between calls


_SEND, _TRY, _BLOCK = range(3)
_NO_ROUNDS: Iterator[Round] = iter(())


def _consume(buffers: list[Any], count: int) -> None:
    """Drop the first ``count`` bytes of ``buffers``."""
    while buffers and count >= len(buffers[0]):
        count -= len(buffers.pop(0))
    if count:
        buffers[0] = memoryview(buffers[0])[count:]
