"""Forwarding of what a worker prints.

Descriptors 1 and 2 are files, and this module follows them as ``tail -f`` would. So C code and
child processes are captured like Python, a writer never waits for a reader, and a crash loses
nothing.
"""

import codecs
import contextlib
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

STREAMS = ("stdout", "stderr")
_BURST = 256 * 1024  # bytes that are forwarded whole, however fast they come
_PER_SECOND = 32 * 1024  # ... and after those
_LEAST = 4096
_MOST_TURNS = 64  # from one stream to the other, that one `forward` keeps in order


class Tail:
    """Reads what has been added to a file. Of a flood, it takes only both ends."""

    def __init__(self, path: str, offset: int | None = None) -> None:
        self._fd = os.open(path, os.O_RDONLY)
        self.offset = os.fstat(self._fd).st_size if offset is None else offset
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.allowance: float = _BURST
        self._time = time.monotonic()

    def length(self) -> int:
        return os.fstat(self._fd).st_size

    def read(self, end: int | None = None) -> list[str | int]:
        """The new text in pieces; a number between two stands for that many bytes left out."""
        start = self.offset
        self.offset = max(start, self.length() if end is None else end)
        size = self.offset - start
        if size <= 0:
            return []
        last, self._time = self._time, time.monotonic()
        limit = int(max(_LEAST, min(_BURST, self.allowance + (self._time - last) * _PER_SECOND)))
        self.allowance = max(0, limit - size)
        if size <= limit:
            return [self._decoder.decode(os.pread(self._fd, size, start))]
        head = os.pread(self._fd, limit // 2, start)
        tail = os.pread(self._fd, limit // 2, self.offset - limit // 2)
        head = head[: head.rfind(b"\n") + 1] or head + b"\n"
        tail = tail[tail.find(b"\n") + 1 :] or tail
        decode = self._decoder.decode
        return [decode(head), size - len(head) - len(tail), decode(tail)]

    def close(self) -> None:
        os.close(self._fd)


class Streams:
    """Sends text and rich output in the order in which they were made."""

    def __init__(self, paths: dict[str, str], send: Callable[[tuple[Any, ...]], None]) -> None:
        self._tails = {name: Tail(path) for name, path in paths.items()}
        self._send = send
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self.task = 0  # whose output this is
        self._writing = STREAMS[0]
        self._turns: deque[tuple[str, int]] = deque(maxlen=_MOST_TURNS)  # a stream, its length

    def keep_order(self) -> None:
        """Note when Python turns from one stream to the other, which the two files don't tell."""

        def write(name: str, original: Callable[[str], int], text: str) -> int:
            if (before := self._writing) != name and os.getpid() == self._pid:
                self._writing = name
                self._turns.append((before, self._tails[before].length()))
            return original(text)

        for name in STREAMS:
            file = getattr(sys, name)
            file.write = partial(write, name, file.write)

    def skip(self) -> dict[str, int]:
        """Pass over what has been written so far. Returns the files' lengths."""
        for tail in self._tails.values():
            tail.read()
        return {name: tail.offset for name, tail in self._tails.items()}

    def begin(self, task: int) -> int:
        """Give what is printed from now on to ``task``. Returns the task that had it."""
        with self._lock:
            self.flush()
            for tail in self._tails.values():
                tail.allowance = _BURST
            before, self.task = self.task, task
            return before

    def forward(self) -> None:
        """Send the text that has reached the files."""
        with self._lock:
            # The lengths are taken first, so that every turn before them has been noted.
            latest = sorted(STREAMS, key=lambda name: name != self._writing)
            lengths = [(name, self._tails[name].length()) for name in latest]
            turns = [self._turns.popleft() for _ in range(len(self._turns))]
            for name, end in (*turns, *lengths):
                if pieces := (tail := self._tails[name]).read(end):
                    self._send(("output", self.task, "stream", (name, pieces, tail.offset)))

    def flush(self) -> None:
        """Send all that was printed so far."""
        for stream in (sys.__stdout__, sys.__stderr__):
            with contextlib.suppress(ValueError, OSError):  # the user may have closed it
                if stream is not None:
                    stream.flush()
        self.forward()

    def publish(self, kind: str, content: Any) -> None:
        """Send something other than text, after the text that came before it."""
        if os.getpid() == self._pid:
            self.flush()
            self._send(("output", self.task, kind, content))


def read_log(path: str, lines: int | None) -> str:
    """A log's text, or its last ``lines``."""
    with open(path, encoding="utf-8", errors="replace", newline="\n") as file:
        return file.read() if lines is None else "".join(deque(file, lines))
