"""What a module's code finds around it on its host: the caller's rank, and the caller's output."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from nbdist import comm, runtime
from nbdist._torch import ps as private
from nbdist.ps import server

Printed = list[tuple[str, str]]
"""Pieces of text, each after the name of its stream."""


class _CallerGroup:
    """The default process group, as far as it can be had without the other trainers."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.refusal: RuntimeError | None = None

    def rank(self) -> int:
        caller = server.caller()
        return int(caller.removeprefix("trainer")) if caller.startswith("trainer") else -1

    def size(self) -> int:
        return len(comm.world().trainers)

    def __getattr__(self, method: str) -> NoReturn:
        if method.startswith("__"):
            raise AttributeError(method)
        self.refusal = self.refusal or RuntimeError(
            f"{self._name} uses torch.distributed ({method}), but it runs on {comm.world().name}, "
            "apart from the trainers. Move the collective out of it, or run it on the trainers."
        )
        raise self.refusal


class _Thread(threading.local):
    group: _CallerGroup | None = None
    printed: Printed | None = None


class _GroupOverride:
    """Made once in a process, by the first replica that runs."""

    def __init__(self) -> None:
        thread = runtime.state(_Thread)
        private.override_default_group(lambda: thread.group)


class _Stream:
    """Stands for ``sys.stdout`` or ``sys.stderr``, and keeps what a replica's thread writes."""

    def __init__(self, name: str) -> None:
        self._name, self._stream, self._thread = name, getattr(sys, name), runtime.state(_Thread)

    def write(self, text: str) -> int:
        if self._thread.printed is None:
            return self._stream.write(text)
        self._thread.printed.append((self._name, text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def is_hosting() -> bool:
    """Whether this thread is running a replica, in which a `RemoteModule` is a plain module."""
    return runtime.state(_Thread).group is not None


@contextmanager
def as_on_the_caller(name: str) -> Iterator[Printed]:
    runtime.state(_GroupOverride)
    for stream in "stdout", "stderr":
        if not isinstance(getattr(sys, stream), _Stream):
            setattr(sys, stream, _Stream(stream))
    thread, group = runtime.state(_Thread), _CallerGroup(name)
    printed: Printed = []
    thread.group, thread.printed = group, printed
    try:
        try:
            yield printed
        finally:
            thread.group = thread.printed = None
            if group.refusal is not None:  # torch's logging of it fails too, and code may catch it
                raise group.refusal from None
    except Exception as error:
        if printed:
            error.add_note("It had printed:\n" + "".join(text for _, text in printed))
        raise


def show(printed: Printed) -> None:
    """On the caller."""
    for stream, text in printed:
        getattr(sys, stream).write(text)
