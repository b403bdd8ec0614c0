"""Traffic on disk: nbdist's own format, CSV, and Chrome's trace format."""

import csv
import gzip
import json
import os
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from nbdist.traffic.links import KINDS
from nbdist.traffic.report import Mark
from nbdist.traffic.table import ROW, TEXT, Table
from nbdist.traffic.traffic import Record, Traffic

FORMAT, VERSION = "nbdist-traffic", 1
_COLUMNS = ROW.names or ()
FilePath = str | os.PathLike[str]


def save(traffic: Traffic, path: FilePath) -> None:
    columns = {column: traffic.table.rows[column].tolist() for column in _COLUMNS}
    columns["time"] = [None if np.isnan(time) else time for time in columns["time"]]
    content = {
        "format": FORMAT,
        "version": VERSION,
        "predicted": traffic.predicted,
        "estimated": sorted(traffic.estimated),
        "workers": dict(traffic.workers),
        "marks": traffic.marks,
        "memory": {device: dict(sizes) for device, sizes in traffic.memory.items()},
        "words": traffic.table.words,
        "columns": columns,
    }
    data, target = json.dumps(content, separators=(",", ":"), default=int).encode(), Path(path)
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:  # a failure leaves an earlier file whole
        draft.write_bytes(gzip.compress(data, 6) if target.suffix == ".gz" else data)
        draft.replace(target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(target)) from None
    finally:
        draft.unlink(missing_ok=True)


def load(path: FilePath, max_bytes: int) -> Traffic:
    data = _read(path, max_bytes)
    try:
        content = json.loads(data)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by Traffic.save, or has been cut short.")
    if content.get("version") != VERSION:
        raise ValueError(
            f"{path} has format version {content.get('version')!r}, and this nbdist reads version "
            f"{VERSION}. Upgrade nbdist to open it."
        )
    try:
        return _parse(content)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise ValueError(f"{path} is damaged: {error!r}.") from None


def _read(path: FilePath, max_bytes: int) -> bytearray:
    """The file, unpacked. It is empty if the packing is damaged."""
    data = bytearray()
    with open(path, "rb") as file:
        source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        try:
            while len(data) <= max_bytes and (piece := source.read(1 << 20)):
                data += piece
        except (EOFError, gzip.BadGzipFile, zlib.error):
            data.clear()
    if len(data) > max_bytes:
        data.clear()  # the traceback would keep it
        raise ValueError(
            f"{path} holds more than {max_bytes:,} bytes when unpacked. If you trust the file, "
            "give Traffic.load a larger max_bytes."
        )
    return data


def _parse(content: dict[str, Any]) -> Traffic:
    words, columns = tuple(map(str, content["words"])), content["columns"]
    rows = np.zeros(len(columns["step"]), ROW)
    for column in _COLUMNS:
        values = np.array(columns[column], ROW[column])
        if values.shape != rows.shape:
            raise ValueError(f"column {column} has the wrong length")
        if column in TEXT and ((values < 0) | (values >= len(words))).any():
            raise ValueError(f"column {column} points outside the words")
        rows[column] = values
    if (rows["last_step"] < rows["step"]).any():
        raise ValueError("a row ends before it starts")
    return Traffic(
        Table(words, rows),
        {str(worker): str(device) for worker, device in content["workers"].items()},
        tuple(Mark(int(step), str(text)) for step, text in content["marks"]),
        {d: {k: int(size) for k, size in sizes.items()} for d, sizes in content["memory"].items()},
        bool(content["predicted"]),
        frozenset(map(str, content["estimated"])),
    )


def write_csv(traffic: Traffic, path: FilePath) -> None:
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow([*Record._fields, "source"])
        source = "predicted" if traffic.predicted else "measured"
        for record in traffic.records:
            basis = "estimated" if record.tensor in traffic.estimated else source
            writer.writerow([*map(_as_text, record), basis])


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula."""
    risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if risky else value


def write_trace(traffic: Traffic, path: FilePath) -> None:
    """A slice for each call and link, under its receiver. It lasts as long as the wait for it.

    Aggregated and predicted transfers have no time, and stand at the start.
    """
    table = traffic.table
    timed = ~np.isnan(table.rows["time"])
    origin = table.rows["time"][timed].min() if timed.any() else 0.0
    starts = np.where(timed, (table.rows["time"] - origin) * 1e6, 0).tolist()
    shared = ("dst", "src", "kind", "op", "phase", "step", "last_step")
    calls: dict[tuple[Any, ...], list[tuple[str, int, float]]] = defaultdict(list)
    columns = map(table.values, (*shared, "tensor", "bytes", "wait"))
    for *key, tensor, size, wait in zip(starts, *columns, strict=True):
        calls[tuple(key)].append((tensor, size, wait))

    workers = dict.fromkeys([*traffic.workers, *traffic.by("dst")])
    pids = {worker: pid for pid, worker in enumerate(workers, 1)}
    suffix = " (predicted)" * traffic.predicted
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": worker + suffix}}
        for worker, pid in pids.items()
    ]
    began: dict[int, float] = {}
    for number, ((start, dst, src, kind, op, phase, step, last), parts) in enumerate(calls.items()):
        tensors: dict[str, int] = defaultdict(int)
        for tensor, size, _ in parts:
            tensors[tensor] += size
        wait = sum(part[2] for part in parts)
        details = {"from": src, "phase": phase, "step": step, "last_step": last, "wait_s": wait}
        details |= {"bytes": sum(tensors.values()), "tensors": tensors}
        event = {"name": f"{kind} {op}", "cat": kind, "id": number, "pid": pids[dst]}
        event["tid"] = KINDS.index(kind) if kind in KINDS else len(KINDS)
        length = max(wait * 1e6, 1) if last == step else 1
        events.append({**event, "ph": "b", "ts": start, "args": details})
        events.append({**event, "ph": "e", "ts": start + length})
        began[step] = min(start, began.get(step, start))
    for mark in traffic.marks:
        start = began.get(mark.step, 0 if mark.step in traffic.steps else max(starts, default=0))
        events.append({"name": mark.text, "ph": "i", "s": "g", "ts": start, "pid": 1, "tid": 0})
    with open(path, "w", encoding="utf-8") as file:
        json.dump({"traceEvents": events, "displayTimeUnit": "ms"}, file)
