"""This worker's record of transfers. Recording appends to a list; rows are worked out in batches.

A collective is recorded by each receiver, since that is who waits for it.
"""

import threading
import time
import uuid
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch

from nbdist.runtime import memory, state
from nbdist.runtime.interrupts import shield
from nbdist.runtime.membership import world
from nbdist.runtime.memory import memory_source as memory_source
from nbdist.traffic.links import Label, Links, apportion, links
from nbdist.traffic.report import Mark, Report
from nbdist.traffic.table import ROW, History, Table, Words, concatenate, link_rows

_BATCH = 256
_CACHED = 4096
_MARKS = 1000


class MeteredCollective(NamedTuple):
    op: str
    members: tuple[str, ...]
    me: int
    device: torch.device
    label: Label
    root: int
    backend: str


class Received(NamedTuple):
    members: tuple[str, ...]
    me: int
    device: torch.device
    label: Label
    sizes: tuple[tuple[int, int], ...]  # sender, bytes
    op: str = "send"


class Way(NamedTuple):
    """What a transfer outside a group carries, and between whom."""

    phase: str
    kind: str
    tensor: str
    op: str
    src: str
    dst: str
    src_device: str = "cpu"
    dst_device: str = "cpu"


# What moved, the step, the time, the wait, and whether it has gone into the history.
Entry = list[Any]


class _Meter:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.step = 0
        self.jobs: set[str] = set()
        self.last_optimizer: int | None = None  # if a plain optimizer, not a job, began this step
        self.moved = False  # whether anything has been recorded in this step
        self.paused = False
        self.clear()

    def clear(self) -> None:
        self.entries: deque[Entry] = deque()
        self.marks: deque[Mark] = deque(maxlen=_MARKS)
        self.earlier_marks: deque[Mark] = deque(maxlen=_MARKS)
        self.earlier = History()  # before `begin_run`
        self.agreeing = 0.0  # seconds of waiting to agree that no record has yet
        self.received: Entry | None = None  # the latest transfer that brought this worker bytes
        self.templates: dict[Any, bytes] = {}
        self.words, self.history, self.session = Words(), History(), uuid.uuid4().hex


jobs = state(_Meter).jobs
"""The open jobs. They number the steps, so `reset` doesn't."""


def record(way: Way, size: int, wait: float = 0.0, receives: bool = False) -> None:
    """Record one transfer made outside a group. Only one of its two ends may do so."""
    add(entry((way, size), wait, receives))


def pause(paused: bool) -> None:
    """While paused, transfers, marks and steps leave no trace."""
    state(_Meter).paused = paused


def set_step(step: int) -> None:
    """Later transfers belong to ``step``."""
    own = state(_Meter)
    if not own.paused:
        _charge_agreeing()
        own.step, own.last_optimizer = step, None


def count_step(optimizer: int) -> None:
    """A plain optimizer has stepped. Several in a row, with no traffic between, are one step."""
    own = state(_Meter)
    if not own.paused and (own.moved or own.last_optimizer in (None, optimizer)):
        _charge_agreeing()
        own.step, own.last_optimizer, own.moved = own.step + 1, optimizer, False


def mark(text: str) -> None:
    """Note a plan edit at the current step."""
    own = state(_Meter)
    if not own.paused:
        own.marks.append(Mark(own.step, text))


def begin_run() -> None:
    """A job starts. Its steps count from 0 again, so its rows are kept apart from earlier ones."""
    own = state(_Meter)
    if own.paused:
        return
    with shield(), own.lock:
        _flush()
        own.earlier.add(own.history.rows())
        own.earlier_marks += own.marks
        own.marks.clear()
        own.history, own.session = History(), uuid.uuid4().hex


def report(cursors: dict[str, tuple[str, int]] | None = None, latest_run: bool = False) -> Report:
    """Everything recorded here; or only what is new, given the `Report.cursor` of each worker.

    ``latest_run`` leaves out all that came before the latest `begin_run`.
    """
    own = state(_Meter)
    name = world().name
    session, count = (cursors or {}).get(name, ("", 0))
    with own.lock:
        _flush()
        news = own.history.since(count) if session == own.session else None
        runs = [own.history] if latest_run else [own.earlier, own.history]
        rows = concatenate([run.rows() for run in runs]) if news is None else news
        table, cursor = Table(tuple(own.words), rows), (own.session, own.history.count)
        marks = tuple(own.marks) if latest_run else (*own.earlier_marks, *own.marks)
    device = world().devices[name]
    return Report(name, device, table, marks, memory.measure(), cursor, whole=news is None)


def reset() -> None:
    """Forget all that has been recorded. A job's steps keep their numbers."""
    own = state(_Meter)
    with own.lock:
        own.clear()
        if own.last_optimizer is not None or not own.jobs:
            own.step, own.last_optimizer = 0, None


def entry(transfer: tuple[Any, ...], wait: float = 0.0, receives: bool = True) -> Entry:
    """Stamp a transfer that is starting. It counts once it is passed to `add`."""
    own = state(_Meter)
    new: Entry = [transfer, own.step, time.time(), wait, False]
    if type(transfer) is MeteredCollective and transfer.op == "broadcast":
        receives = transfer.root != transfer.me
    if receives and not own.paused:
        agreeing, own.agreeing, own.received = own.agreeing, 0.0, new
        new[2] -= agreeing
        new[3] += agreeing
    return new


def waited_to_agree(seconds: float) -> None:
    """Control messages have no records, so this goes to the next transfer that is received.

    If the step has no more of those, it goes to the step's last.
    """
    own = state(_Meter)
    if not own.paused:
        own.agreeing += seconds


def forget_agreeing() -> None:
    """A cell begins. Waiting for the last one to end, or for a recovery, held no transfer up."""
    state(_Meter).agreeing = 0.0


def _charge_agreeing() -> None:
    own = state(_Meter)
    seconds, own.agreeing = own.agreeing, 0.0
    if seconds and own.received is not None and own.received[1] == own.step:
        waited(own.received, seconds)


def add(new: Entry) -> None:
    own = state(_Meter)
    if own.paused:
        return
    own.moved = True
    own.entries.append(new)
    if len(own.entries) > _BATCH:
        with shield(), own.lock:
            _flush(keep=16)  # the latest may still be waited for


def waited(one: Entry, seconds: float) -> None:
    if one[4]:
        state(_Meter).entries.append([one[0], one[1], time.time() - seconds, seconds, None])
    else:
        one[3] += seconds


def _flush(keep: int = 0) -> None:
    own = state(_Meter)
    batch = [own.entries.popleft() for _ in range(len(own.entries) - keep)]
    if not batch:
        return
    wait_only = [one[4] is None for one in batch]
    for one in batch:
        one[4] = True
    templates = [_template(one[0]) for one in batch]
    rows = np.frombuffer(bytearray().join(templates), ROW)
    counts = np.array(list(map(len, templates))) // ROW.itemsize
    rows["step"] = rows["last_step"] = np.repeat([one[1] for one in batch], counts)
    rows["time"] = np.repeat([one[2] for one in batch], counts)
    rows["wait"] *= np.repeat([one[3] for one in batch], counts)
    if any(wait_only):
        late = np.repeat(wait_only, counts)
        rows["bytes"][late] = rows["payload"][late] = 0
    own.history.add(rows)


def _template(transfer: Any) -> bytes:
    """The rows of one transfer. ``wait`` holds each row's share of the time spent waiting."""
    own = state(_Meter)
    if (known := own.templates.get(transfer)) is not None:
        return known
    if len(own.templates) >= _CACHED:
        own.templates.clear()
    if isinstance(transfer, MeteredCollective | Received):
        rows = _group_rows(transfer)
        rows["wait"] = rows["bytes"] / max(rows["bytes"].sum(), 1)
    else:
        way, size = transfer
        codes = (own.words[str(word)] for word in way)
        rows = np.array([(0, 0, *codes, size, size, 1.0, 0.0, False)], ROW)
    return own.templates.setdefault(transfer, rows.tobytes())


def _group_rows(transfer: MeteredCollective | Received) -> np.ndarray:
    own = state(_Meter)
    here, label, device = world(), transfer.label, transfer.device
    devices = ["cpu" if device.type == "cpu" else here.devices[one] for one in transfer.members]
    devices[transfer.me] = here.device_name(device)
    members, places = own.words.codes(transfer.members)[None], own.words.codes(devices)[None]
    fixed = {
        "kind": own.words[label.kind],
        "phase": own.words[label.phase],
        "op": own.words[transfer.op],
        "modelled": isinstance(transfer, MeteredCollective) and transfer.backend == "nccl",
    }
    read = _collective_links if isinstance(transfer, MeteredCollective) else _received_links
    return concatenate(
        [
            link_rows(one, members, places, tensor=own.words[name], **fixed)
            for (name, _), one in zip(label.tensors, read(transfer), strict=True)  # type: ignore[arg-type]
        ]
    )


def _collective_links(call: MeteredCollective) -> list[Links]:
    count, found = len(call.members), []
    for _, size in call.label.tensors:
        if call.op == "sparse_all_reduce":
            # Gloo passes each member's rows around a ring, and only their owner knows how many.
            pieces = tuple(size if i == call.me else 0 for i in range(count))
            found.append(links("all_gather", count, pieces))  # type: ignore[arg-type]
        else:
            every = links(call.op, count, size, call.root, call.backend)
            found.append(Links(*(column[every.dst == call.me] for column in every)))
    return found


def _received_links(call: Received) -> list[Links]:
    weights = [sum(size) if isinstance(size, tuple) else size for _, size in call.label.tensors]
    senders = np.array([sender for sender, _ in call.sizes])
    shares = np.array([apportion(size, weights) for _, size in call.sizes]).T
    return [Links(senders, np.full(len(senders), call.me), share, share) for share in shares]
