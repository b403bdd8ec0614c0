"""The bytes that each device holds during a step."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from nbdist.plan import Device, Layout, ParamInfo, Served
from nbdist.planner import peak, shards
from nbdist.planner.step import PlannedStep
from nbdist.ps.prediction import mode_of

KINDS = ("parameter", "gradient", "optimizer")


@dataclass(frozen=True)
class Memory:
    """What is stored has one entry for each of `KINDS`, as they stand between backward and step."""

    trainers: np.ndarray
    """On each trainer's own device."""
    elsewhere: dict[Device, np.ndarray]
    working: np.ndarray
    """An estimate of how much more each trainer holds at its peak, in a pass or in the update."""

    @property
    def peak(self) -> int:
        """The estimated peak of the fullest device."""
        trainer = int((self.trainers.sum(1) + self.working).max())
        return max([trainer, *(int(held.sum()) for held in self.elsewhere.values())])


def account(step: PlannedStep) -> Memory:
    mesh, workers = step.mesh, step.workers
    trainers = np.zeros((mesh.size, len(KINDS)), np.int64)
    elsewhere: dict[Device, np.ndarray] = defaultdict(lambda: np.zeros(len(KINDS), np.int64))
    elsewhere.update({device: elsewhere[device] for device in workers.server_devices})
    alike: dict[tuple[Layout, tuple[int, ...]], list[ParamInfo]] = defaultdict(list)
    for info, layout in step.on_mesh:
        alike[layout, info.shape].append(info)
    for (layout, shape), infos in alike.items():
        per_element, fixed = np.sum([_rates(step, info) for info in infos], axis=0)
        trainers += shards.elements(layout, shape, mesh)[:, None] * per_element
        trainers[list(layout.holders(mesh))] += fixed
    borrowed, unreduced = np.zeros(mesh.stages, np.int64), _sparse_gradients(step)
    for info, placement in step.served:
        if info.kind == "table":
            continue
        per_element, fixed = _rates(step, info, placement)
        if mode_of(placement, step.plan) == "geo":
            # A trainer trains a copy, and keeps the last value that it pulled.
            trainers += info.numel * (per_element + np.array([info.itemsize, 0, 0])) + fixed
            unreduced[info.name] = int(info.numel * per_element[1] + fixed[1])
            borrowed += info.computed(step.plan).nbytes * (info.name in step.target.resolved.cast)
            per_element, fixed = np.array([info.itemsize, 0, 0]), np.zeros(3, np.int64)
        elif placement.module is None and info.name not in step.trace.lookups:
            size = info.computed(step.plan).nbytes * (info.name in step.read)
            borrowed[step.readers(info.name)] += size
        for block in placement.blocks:
            device, rows = block.device, block.stop - block.start
            own = not device.is_server and workers.devices[device.worker] == device
            held = trainers[device.index] if own else elsewhere[device]
            held += rows * prod(info.shape[1:]) * per_element + fixed
            if info.kind == "sparse" and fixed[1]:  # the gradient's rows spread over the blocks
                held[1] -= fixed[1] - fixed[1] * rows // info.rows
    working = [
        _working(step, stage, unreduced, size) for stage, size in enumerate(borrowed.tolist())
    ]
    return Memory(trainers, dict(elsewhere), np.array(working)[shards.stages(mesh)])


def _working(step: PlannedStep, stage: int, unreduced: Mapping[str, int], borrowed: int) -> int:
    # Gradients are in `Memory.trainers`, but in the passes they come one by one.
    dense = (pair for pair in step.held(stage) if pair[0].kind == "dense" and step.trains(pair[0]))
    passes = borrowed - sum(_held(step, info, layout) * info.itemsize for info, layout in dense)
    if step.mesh.staged:
        passes += peak.of_stage(step, stage)
    else:
        passes += peak.of_passes(step, unreduced) - sum(unreduced.values())
    most = max(passes, _owned(step), _scratch(step, stage))
    return most + _frozen_casts(step, stage) + sum(step.buffers.values())


def _held(step: PlannedStep, info: ParamInfo, layout: Layout) -> int:
    """The elements that its first holder stores."""
    return int(shards.elements(layout, info.shape, step.mesh)[layout.holders(step.mesh)[0]])


def _sparse_gradients(step: PlannedStep) -> dict[str, int]:
    sparse = (info for info, _ in step.on_mesh if info.kind == "sparse")
    return {info.name: int(_rates(step, info)[1, 1]) for info in sparse}


def _scratch(step: PlannedStep, stage: int) -> int:
    """What the hungriest optimizer allocates in its step."""
    held: dict[int, int] = defaultdict(int)
    for info, layout in step.held(stage):
        if step.trains(info) and info.elementwise and (state := step.states.get(info.name)):
            held[state.optimizer] += _held(step, info, layout) * state.scratch
    return max(held.values(), default=0)


def _frozen_casts(step: PlannedStep, stage: int) -> int:
    cast = step.target.resolved.cast & step.read
    return sum(
        _held(step, info, layout) * info.computed(step.plan).itemsize
        for info, layout in step.held(stage)
        if info.name in cast and not info.requires_grad
    )


def _owned(step: PlannedStep) -> int:
    """The most bytes that a trainer holds to update whole tensors, once backward is over."""
    held: dict[int, int] = defaultdict(int)
    for info, owner in step.owners.items():
        held[owner] += 2 * info.nbytes + info.numel * step.state(info).per_element
    return max(held.values(), default=0)


def _rates(step: PlannedStep, info: ParamInfo, served: Served | None = None) -> np.ndarray:
    """Bytes of each kind: for each element that is held, and once for each shard or block."""
    state, gradient, sparse = step.state(info), info.itemsize * step.trains(info), 0
    if served is not None and mode_of(served, step.plan) == "async":
        gradient *= step.mesh.size  # one for each trainer, if all are about to step
    if info.kind == "sparse" and gradient:
        rows = min(info.rows, step.touched_rows(info) * step.mesh.size)
        gradient, sparse = 0, rows * prod(info.shape[1:]) * info.itemsize
    return np.array([[info.itemsize, gradient, state.per_element], [0, sparse, state.fixed]])


def activations(step: PlannedStep, stage: int) -> int:
    if step.mesh.staged:
        return peak.stage_activations(step, stage)
    return round(step.trace.activations * step.share(0).activations)
