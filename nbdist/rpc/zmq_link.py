"""One ordered, two-way message channel between the notebook and each worker."""

import contextlib
import os
import pickle
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import zmq


class ZmqLink:
    """A ZeroMQ socket with the thread that owns it. Any thread may `send`; none ever blocks.

    ``receive(message, sender)`` runs on that thread. So does ``tick()``, after each burst of work:
    it returns the seconds after which it wants to run again, or None. Messages are pickles,
    unless ``decode`` reads them.
    """

    def __init__(
        self,
        kind: int,
        receive: Callable[[Any, bytes | None], None],
        tick: Callable[[], float | None],
        decode: Callable[[bytes], Any] | None = None,
    ) -> None:
        self._context = zmq.Context()
        self.socket = self._context.socket(kind)
        self.socket.sndhwm = self.socket.rcvhwm = self.socket.linger = 0
        # Collected as garbage together with its socket, a context would wait for that for ever.
        weakref.finalize(self, self.socket.close).atexit = False  # type: ignore[misc]
        self._routed = kind == zmq.ROUTER
        self._receive, self._tick, self._decode = receive, tick, decode
        self._work: deque[Callable[[], object]] = deque()
        self._wake_reader, self._wake_writer = os.pipe()
        os.set_blocking(self._wake_writer, False)
        self._wake_lock = threading.RLock()
        self._open = True
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="nbdist-link", daemon=True)

    def start(self) -> None:
        """Begin to deliver messages, once the socket is bound or connected."""
        self._thread.start()

    def send(self, message: tuple[Any, ...], to: bytes | None = None) -> None:
        """Queue a message. Its `pickle.PickleBuffer` objects go out without being copied."""
        buffers: list[pickle.PickleBuffer] = []
        head = pickle.dumps(message, 5, buffer_callback=buffers.append)
        frames: list[Any] = [*([to] if to else []), head, *(buffer.raw() for buffer in buffers)]
        self.soon(partial(self.socket.send_multipart, frames, copy=False))

    def soon(self, work: Callable[[], object]) -> None:
        """Have the link's thread call ``work``, after all that was queued before."""
        if os.getpid() != self._pid:  # a forked child has no such thread
            return
        with self._wake_lock, contextlib.suppress(BlockingIOError):
            if self._open:
                self._work.append(work)
                os.write(self._wake_writer, b"!")

    def close(self) -> None:
        """Stop the thread and free the socket."""
        with self._wake_lock:
            if not self._open:
                return
            self._open = False
            with contextlib.suppress(BlockingIOError):
                os.write(self._wake_writer, b"!")
        if self._thread.is_alive():
            self._thread.join()
        self._context.destroy()
        os.close(self._wake_reader)
        os.close(self._wake_writer)

    def _serve(self) -> None:
        poller = zmq.Poller()
        poller.register(self.socket, zmq.POLLIN)
        poller.register(self._wake_reader, zmq.POLLIN)
        while self._open or self._work:
            patience = _guarded(self._tick)
            ready = dict(poller.poll(None if patience is None else patience * 1000))
            if self._wake_reader in ready:
                os.read(self._wake_reader, 4096)
            if self.socket in ready:
                _guarded(self._deliver)
            while self._work:
                _guarded(self._work.popleft())

    def _deliver(self) -> None:
        frames = self.socket.recv_multipart(copy=False)
        sender = frames.pop(0).bytes if self._routed else None
        buffers = [frame.buffer for frame in frames]
        if self._decode is not None:
            self._receive(self._decode(bytes(buffers[0])), sender)
        else:
            self._receive(pickle.loads(buffers[0], buffers=buffers[1:]), sender)


def _guarded(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except Exception:  # one bad message must not silence the link
        traceback.print_exc()
        return None
