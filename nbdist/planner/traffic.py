"""Every transfer of a step, as the meter would record it."""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from math import prod

import numpy as np

from nbdist.plan import PP, Layout, Mesh, ParamInfo
from nbdist.planner import experts, served, shards
from nbdist.planner.step import PlannedStep
from nbdist.sharding import tiles
from nbdist.traffic import Label, Prediction, Traffic

_ID_BYTES = 8


def predict(step: PlannedStep, memory: Mapping[str, Mapping[str, int]], backend: str) -> Traffic:
    builder = _TrafficBuilder(step, backend)
    builder.gathers()
    builder.model_axes()
    builder.experts()
    builder.gradients()
    builder.buffers()
    builder.owners()
    builder.servers()
    return builder.prediction.build(memory)


class _TrafficBuilder:
    def __init__(self, step: PlannedStep, backend: str) -> None:
        self._step, self._mesh = step, step.mesh
        self._names = np.array([device.worker for device in step.workers.trainer_devices])
        self._devices = np.array(step.workers.trainers)
        self._everyone = tuple(step.mesh.sizes)
        devices = {name: device.device for name, device in step.workers.devices.items()}
        self.prediction = Prediction(devices, backend)

    def gathers(self) -> None:
        step = self._step
        for (bucket, phase), times in step.gathers.items():
            for name in step.buckets.gathers[bucket]:
                info, layout = step.buckets.computed[name], step.buckets.params[name][1]
                if step.buckets.is_whole(bucket):
                    self._assemble(info, layout, phase, times)
                else:
                    axes = step.buckets.data_axes[name]
                    self._by_shard("all_gather", axes, "parameter", phase, info, layout, times)

    def model_axes(self) -> None:
        """Every group along the model axes does the same, so only rank 0's is worked out."""
        if self._step.completion is None:
            return
        lines = shards.groups(self._mesh, self._mesh.model)
        positions = {rank: position for position, rank in enumerate(lines[0].tolist())}
        calls = Counter(
            one
            for rank in positions
            for one in self._step.completion.collectives(rank)
            if one.op == "send" or one.members[0] == rank
        )
        for (op, members, label), times in calls.items():
            groups = lines[:, [positions[rank] for rank in members]]
            if op != "send":
                self._collective(op, groups, label, times)
                continue
            for name, size in label.tensors:
                self._direct(label, name, "send", groups[:, 0], groups[:, 1], size * times)

    def experts(self) -> None:
        for tensor, phase, groups, sizes in experts.all_to_alls(self._step):
            src, dst = sizes.nonzero()
            ends, size = (groups[:, src].ravel(), groups[:, dst].ravel()), sizes[src, dst]
            label = Label("activation", phase, ())
            self._direct(label, tensor, "send", *ends, np.tile(size, len(groups)), estimated=True)
        for info, tile, axes in experts.replicated(self._step):
            self._by_shard("all_reduce", axes, "gradient", "backward", info, tile)

    def gradients(self) -> None:
        step, mesh = self._step, self._mesh
        for info in step.own_gradients():
            label = Label("gradient", "backward", ((info.name, info.reduced(step.plan).nbytes),))
            self._collective("all_reduce", shards.groups(mesh, mesh.model), label)
        for info, layout in step.ties():
            info, tile = step.buckets.reduced[info.name], layout.only(mesh.model)
            lines = shards.groups(mesh, (PP,))[:, list(layout.stages)]
            sizes = shards.elements(tile, info.shape, mesh)[lines[:, 0]] * info.itemsize
            for size in np.unique(sizes).tolist():
                label = Label("gradient", "backward", ((info.name, size),))
                self._collective("all_reduce", lines[sizes == size], label)
        for names, scattered, summed in step.reductions:
            for name in names:
                info, layout = step.buckets.reduced[name], step.buckets.params[name][1]
                self._by_shard("reduce_scatter", scattered, "gradient", "backward", info, layout)
                self._by_shard("all_reduce", summed, "gradient", "backward", info, layout)
        for info, _ in step.on_mesh:
            if info.kind == "sparse" and step.trains(info) and mesh.size > 1:
                row = _ID_BYTES + prod(info.shape[1:]) * info.reduced(step.plan).itemsize
                label = Label("gradient", "backward", ((info.name, step.touched_rows(info) * row),))
                self.prediction.collective("all_gather", [range(mesh.size)], label, estimated=True)

    def buffers(self) -> None:
        if self._step.lockstep and self._step.trace.trained:
            label = Label("other", "backward", tuple(self._step.buffers.items()))
            self._collective("broadcast", shards.groups(self._mesh, self._everyone), label)

    def owners(self) -> None:
        step, count = self._step, self._mesh.size
        for info, owner in step.owners.items():
            spread = tiles.tiles_of(step.buckets.params[info.name][1], info.shape, self._mesh)
            whole = tiles.whole_on([owner], info.shape, count)
            both = {"parameter": info.itemsize, "optimizer": step.state(info).per_element}
            ways = (spread, whole, both | {"gradient": info.itemsize}), (whole, spread, both)
            for old, new, rates in ways:
                moves = (m for m in tiles.transfers(old, new) if m.sender != m.receiver)
                if rows := [(m.sender, m.receiver, m.elements) for m in moves]:
                    src, dst, elements = np.array(rows).T
                    for kind in filter(rates.__getitem__, rates):
                        label, size = Label(kind, "update", ()), elements * rates[kind]
                        self._direct(label, info.name, "send", src, dst, size)

    def servers(self) -> None:
        for phase, kind, tensor, op, holder, size, estimated, stages in served.exchanges(
            self._step
        ):
            others = self._names != holder.worker
            if stages is not None:
                others &= np.isin(shards.stages(self._mesh), stages)
            ends = (self._names[others].tolist(), self._devices[others].tolist())
            there = (holder.worker, holder.device)
            (src, src_device), (dst, dst_device) = (ends, there) if op == "push" else (there, ends)
            self.prediction.record(
                kind=kind, phase=phase, tensor=tensor, op=op, src=src, dst=dst,
                src_device=src_device, dst_device=dst_device, bytes=size, estimated=estimated,
            )  # fmt: skip

    def _by_shard(
        self,
        op: str,
        axes: tuple[str, ...],
        kind: str,
        phase: str,
        info: ParamInfo,
        layout: Layout,
        times: int = 1,
    ) -> None:
        """A collective along ``axes`` in which each member has its own shard of a parameter."""
        if not axes:
            return
        for groups, size in _alike_groups(self._mesh, axes, layout, info.shape, info.itemsize):
            self._collective(op, groups, Label(kind, phase, ((info.name, size),)), times)

    def _assemble(self, info: ParamInfo, layout: Layout, phase: str, times: int) -> None:
        count = self._mesh.size
        old = tiles.tiles_of(layout, info.shape, self._mesh)
        moves = tiles.transfers(old, tiles.whole_on(range(count), info.shape, count))
        rows = [(m.sender, m.receiver, m.elements) for m in moves if m.sender != m.receiver]
        if rows:
            src, dst, elements = np.array(rows).T
            size = elements * info.itemsize * times
            self._direct(Label("parameter", phase, ()), info.name, "send", src, dst, size)

    def _collective(self, op: str, groups: np.ndarray, label: Label, times: int = 1) -> None:
        if groups.shape[1] > 1 and label.tensors:
            self.prediction.collective(op, groups.tolist(), label, times=times)

    def _direct(
        self,
        label: Label,
        tensor: str,
        op: str,
        src: np.ndarray,
        dst: np.ndarray,
        size: int | np.ndarray,
        estimated: bool = False,
    ) -> None:
        self.prediction.record(
            kind=label.kind, phase=label.phase, tensor=tensor, op=op,
            src=self._names[src].tolist(), src_device=self._devices[src].tolist(),
            dst=self._names[dst].tolist(), dst_device=self._devices[dst].tolist(),
            bytes=size, estimated=estimated,
        )  # fmt: skip


@lru_cache(maxsize=256)
def _alike_groups(
    mesh: Mesh, axes: tuple[str, ...], layout: Layout, shape: tuple[int, ...], itemsize: int
) -> list[tuple[np.ndarray, int | tuple[int, ...]]]:
    """The groups along ``axes`` whose shards have the same sizes, each with those sizes."""
    groups = shards.groups(mesh, axes)
    if layout.stages:
        groups = groups[np.isin(shards.stages(mesh)[groups[:, 0]], layout.stages)]
    sizes = (shards.elements(layout, shape, mesh) * itemsize)[groups]
    alike: dict[tuple[int, ...], list[int]] = {}
    for line, row in enumerate(sizes.tolist()):
        alike.setdefault(tuple(row), []).append(line)
    return [(groups[lines], row[0] if len(set(row)) == 1 else row) for row, lines in alike.items()]
