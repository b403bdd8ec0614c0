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

from nbdist.runtime import memory
from nbdist.runtime.interrupts import shield
from nbdist.runtime.membership import world
from nbdist.runtime.memory import memory_source as memory_source
from nbdist.traffic.links import KINDS, Label, Links, apportion, links
from nbdist.traffic.report import Mark, Report
from nbdist.traffic.table import ROW, History, Table, Words, concatenate, link_rows

_BATCH = 256
_CACHED = 4096
_MARKS = 1000


class Collective(NamedTuple):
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


# What moved, the step, the time, the wait, and whether it has gone into the history.
Entry = list[Any]

_lock = threading.RLock()
_entries: deque[Entry] = deque()
_marks: deque[Mark] = deque(maxlen=_MARKS)
_templates: dict[Any, np.ndarray] = {}
_words, _history, _session = Words(), History(), uuid.uuid4().hex
_step = 0
_last_optimizer: int | None = None  # if a plain optimizer, and not a job, began this step
jobs: set[str] = set()
"""The open jobs. They number the steps, so `reset` doesn't."""
_moved = False  # whether anything has been recorded in this step
_paused = False


def record(
    *,
    kind: str,
    phase: str,
    tensor: str,
    op: str,
    src: str,
    dst: str,
    src_device: str = "cpu",
    dst_device: str = "cpu",
    bytes: int,
    payload: int | None = None,
    wait: float = 0.0,
) -> None:
    """Record one transfer made outside a group. Only one of its two ends may do so."""
    if kind not in KINDS:
        raise ValueError(f"kind is {kind!r}; it must be one of {', '.join(KINDS)}.")
    route = (phase, kind, tensor, op, src, dst, src_device, dst_device)
    add([(route, bytes, bytes if payload is None else payload), _step, time.time(), wait, False])


def pause(paused: bool) -> None:
    """While paused, transfers, marks and steps leave no trace."""
    global _paused
    _paused = paused


def set_step(step: int) -> None:
    """Later transfers belong to ``step``."""
    global _step, _last_optimizer
    if not _paused:
        _step, _last_optimizer = step, None


def count_step(optimizer: int) -> None:
    """A plain optimizer has stepped. Several in a row, with no traffic between, are one step."""
    global _step, _last_optimizer, _moved
    if not _paused and (_moved or _last_optimizer in (None, optimizer)):
        _step, _last_optimizer, _moved = _step + 1, optimizer, False


def mark(text: str) -> None:
    """Note a plan edit at the current step."""
    if not _paused:
        _marks.append(Mark(_step, text))


def report(cursors: dict[str, tuple[str, int]] | None = None) -> Report:
    """Everything recorded here; or only what is new, given the `Report.cursor` of each worker."""
    name = world().name
    session, count = (cursors or {}).get(name, ("", 0))
    with _lock:
        _flush()
        news = _history.since(count) if session == _session else None
        table = Table(tuple(_words), _history.rows() if news is None else news)
        cursor, marks = (_session, _history.count), tuple(_marks)
    device = world().devices[name]
    return Report(name, device, table, marks, memory.measure(), cursor, whole=news is None)


def reset() -> None:
    """Forget all that has been recorded. A job's steps keep their numbers."""
    global _words, _history, _session, _step, _last_optimizer
    with _lock:
        _entries.clear()
        _marks.clear()
        _templates.clear()
        _words, _history, _session = Words(), History(), uuid.uuid4().hex
        if _last_optimizer is not None or not jobs:
            _step, _last_optimizer = 0, None


def entry(transfer: Collective | Received) -> Entry:
    """Stamp a transfer that is starting. It counts once it is passed to `add`."""
    return [transfer, _step, time.time(), 0.0, False]


def add(new: Entry) -> None:
    global _moved
    if _paused:
        return
    _moved = True
    _entries.append(new)
    if len(_entries) > _BATCH:
        with shield(), _lock:
            _flush(keep=16)  # the latest may still be waited for


def waited(one: Entry, seconds: float) -> None:
    if one[4]:
        _entries.append([one[0], one[1], time.time() - seconds, seconds, None])
    else:
        one[3] += seconds


def _flush(keep: int = 0) -> None:
    batch = [_entries.popleft() for _ in range(len(_entries) - keep)]
    if not batch:
        return
    wait_only = [one[4] is None for one in batch]
    for one in batch:
        one[4] = True
    templates = [_template(one[0]) for one in batch]
    rows, counts = concatenate(templates), [len(template) for template in templates]
    rows["step"] = rows["last_step"] = np.repeat([one[1] for one in batch], counts)
    rows["time"] = np.repeat([one[2] for one in batch], counts)
    rows["wait"] *= np.repeat([one[3] for one in batch], counts)
    if any(wait_only):
        late = np.repeat(wait_only, counts)
        rows["bytes"][late] = rows["payload"][late] = 0
    _history.add(rows)


def _template(transfer: Any) -> np.ndarray:
    """The rows of one transfer. ``wait`` holds each row's share of the time spent waiting."""
    rows = _templates.get(transfer)
    if rows is None:
        if len(_templates) >= _CACHED:
            _templates.clear()
        if isinstance(transfer, Collective | Received):
            rows = _group_rows(transfer)
            rows["wait"] = rows["bytes"] / max(rows["bytes"].sum(), 1)
        else:
            route, moved, payload = transfer
            codes = (_words[str(word)] for word in route)
            rows = np.array([(0, 0, *codes, moved, payload, 1.0, 0.0, False)], ROW)
        _templates[transfer] = rows
    return rows


def _group_rows(transfer: Collective | Received) -> np.ndarray:
    here, label, device = world(), transfer.label, transfer.device
    devices = ["cpu" if device.type == "cpu" else here.devices[one] for one in transfer.members]
    devices[transfer.me] = here.device_name(device)
    members, places = _words.codes(transfer.members)[None], _words.codes(devices)[None]
    fixed = {
        "kind": _words[label.kind],
        "phase": _words[label.phase],
        "op": _words[transfer.op],
        "modelled": isinstance(transfer, Collective) and transfer.backend == "nccl",
    }
    read = _collective_links if isinstance(transfer, Collective) else _received_links
    return concatenate(
        [
            link_rows(own, members, places, tensor=_words[name], **fixed)
            for (name, _), own in zip(label.tensors, read(transfer), strict=True)  # type: ignore[arg-type]
        ]
    )


def _collective_links(call: Collective) -> list[Links]:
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
