"""What each trainer exchanges with the holders of blocks, tables and remote modules in a step."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from nbdist.plan import Device, ParamInfo, Served, Workers
from nbdist.planner.step import PlannedStep
from nbdist.ps import prediction
from nbdist.ps.tables.hashing import owners

_ID_BYTES = 8
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Exchange(NamedTuple):
    """Bytes between ``holder`` and every trainer but itself. A "push" goes to the holder.

    With ``stages``, only their trainers take part.
    """

    phase: str
    kind: str
    tensor: str
    op: str
    holder: Device
    bytes: int
    estimated: bool = False
    stages: Sequence[int] | None = None


class _AnyTrainer(Workers):
    """One trainer that holds no blocks, and stands for each of the real ones."""

    trainer_devices = (Device("any"),)


def exchanges(step: PlannedStep) -> list[Exchange]:
    found: list[Exchange] = []
    for info, placement in step.served:
        if placement.module is not None:
            continue
        if info.kind == "table":
            found += _table(step, info, placement)
        elif info.name in step.read:
            geo = prediction.mode_of(placement, step.plan) == "geo"
            by_rows = info.name in step.trace.lookups and not geo
            found += _rows(step, info, placement) if by_rows else _blocks(step, info, placement)
    for module, device in step.target.resolved.run.items():
        found += _module(step, module, device)
    return [exchange for exchange in found if exchange.bytes]


def _blocks(step: PlannedStep, info: ParamInfo, placement: Served) -> Iterator[Exchange]:
    """In geo mode, this is the mean over the steps between two exchanges."""
    plan = step.plan
    geo = prediction.mode_of(placement, plan) == "geo"
    every, stages = (plan.geo_steps, None) if geo else (1, step.readers(info.name))
    for one in prediction.transfers(info, placement, plan, _AnyTrainer(()), step.trains(info)):
        holder = one.dst if one.op == "push" else one.src
        yield Exchange(
            one.phase, one.kind, one.tensor, one.op, holder, one.bytes // every, stages=stages
        )


def _rows(step: PlannedStep, info: ParamInfo, placement: Served) -> Iterator[Exchange]:
    for lookup in step.trace.lookups[info.name]:
        edges = np.searchsorted(lookup.ids, [block.stop for block in placement.blocks])
        counts = np.diff(edges, prepend=0).tolist()
        for block, count in zip(placement.blocks, counts, strict=True):
            ids, ends, size = count * _ID_BYTES, (block.device,), count * prod(info.shape[1:])
            rows = size * info.computed(step.plan).itemsize
            pushed = ids + size * info.reduced(step.plan).itemsize
            yield Exchange("forward", "other", info.name, "push", *ends, ids, True)
            yield Exchange("forward", "parameter", info.name, "pull", *ends, rows, True)
            if step.trains(info):
                yield Exchange("backward", "gradient", info.name, "push", *ends, pushed, True)


def _table(step: PlannedStep, info: ParamInfo, placement: Served) -> Iterator[Exchange]:
    def per_shard(keys: Sequence[int]) -> Iterator[tuple[Device, int]]:
        shards = owners(np.array(keys, np.int64), len(placement.blocks))
        counts = np.bincount(shards, minlength=len(placement.blocks)).tolist()
        return zip((block.device for block in placement.blocks), counts, strict=True)

    name, lookups = info.name, step.trace.lookups.get(info.name, [])
    for ids, row_bytes, id_bytes, _ in lookups:
        for holder, count in per_shard(ids):
            yield Exchange("forward", "other", name, "push", holder, count * id_bytes, True)
            yield Exchange("forward", "parameter", name, "pull", holder, count * row_bytes, True)
    if lookups and step.trains(info):
        keys = [key for lookup in lookups for key in lookup.ids]
        _, row_bytes, _, distinct = lookups[0]
        row_bytes = (
            row_bytes // info.computed(step.plan).itemsize * info.reduced(step.plan).itemsize
        )
        for holder, count in per_shard(list(set(keys)) if distinct else keys):
            yield Exchange("backward", "other", name, "push", holder, count * _ID_BYTES, True)
            yield Exchange("backward", "gradient", name, "push", holder, count * row_bytes, True)


def _module(step: PlannedStep, module: str, device: Device) -> Iterator[Exchange]:
    for call in step.trace.calls.get(module, ()):
        for phase, edge, op, size in (
            ("forward", "input", "push", call.inputs),
            ("forward", "output", "pull", call.outputs),
            ("backward", "output", "push", call.output_grads),
            ("backward", "input", "pull", call.input_grads),
        ):
            yield Exchange(phase, "activation", f"{module}:{edge}", op, device, size)
        # Buffers come back when they change, as the statistics of a batch norm do.
        inside = (name for name in step.buffers if name.startswith(f"{module}.".lstrip(".")))
        changed = sum(step.buffers[name] for name in inside if name.endswith(_STATISTICS))
        yield Exchange("forward", "other", module, "pull", device, changed, True)
