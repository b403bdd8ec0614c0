"""The plain data that a worker and the notebook exchange.

A message is a tuple that starts with its kind.
Functions are pickled by reference. The notebook sends:

- ``("task", id, function, args)``: run on the main thread, when idle or paused;
- ``("ask", id, function, args)``: run at once on a thread of its own;
- ``("post", id, function, args)``: the same, but after earlier posts have ended;
- ``("control", id, method, args)``: a quick method of `nbdist.worker.tasks.Tasks`.

A worker sends:

- ``("ready", name, pid, log lengths)``, once;
- ``("reply", id, value, failure)``, for each of the above;
- ``("output", id, kind, content)``, where ``id`` is the task that it belongs to;
- ``("paused",)``, when it stops at a step boundary.
"""

from dataclasses import dataclass

from nbdist.runtime.boundary import Position


@dataclass(frozen=True)
class Settings:
    """All that a worker must know to boot."""

    name: str
    trainers: tuple[str, ...]  # default devices, in the notebook's numbering
    servers: tuple[str, ...]
    gpu_count: int
    gpus: tuple[int, ...] | None  # the notebook's number for each GPU that this worker sees
    endpoint: str  # where the notebook listens
    folder: str  # private to the cluster's user, on this host
    secret: str
    epoch: int = 0
    store: tuple[str, int] | None = None  # where the cluster's store listens, with several hosts
    address: str = "127.0.0.1"  # where the other workers reach this one
    host: str | None = None


@dataclass(frozen=True)
class Failure:
    """An exception on a worker."""

    kind: str
    message: str
    traceback: str
    secondary: bool = False  # it only follows from an interrupt, or from another worker's failure


@dataclass(frozen=True)
class CellProgress:
    """Where a cell is, as seen by somebody who wants it paused."""

    position: Position
    paused: bool
    lockstep: bool
    blocked: bool  # in a collective, or on a server


def log_path(folder: str, worker: str, stream: str) -> str:
    """The file that receives a worker's ``stdout`` or ``stderr``."""
    return f"{folder}/{worker}.{stream}"
