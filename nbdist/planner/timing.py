"""A small cost model: how long the busiest trainer takes over a step."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from math import ceil, log2

from nbdist.plan import PP, Mesh
from nbdist.planner import experts, served, shards
from nbdist.planner.hardware import Hardware
from nbdist.planner.step import PlannedStep
from nbdist.planner.trace import KernelCounts
from nbdist.planner.work_share import collectives
from nbdist.traffic.units import format_time

# What nbdist's own Python costs, in kernel launches.
_PER_STEP = 20
_PER_GRADIENT = 3
_PER_INTERCEPTED_READ = 12
_PER_INTERCEPTED_TENSOR = 15
_PER_RECORDED_OP = 1.0


@dataclass(frozen=True)
class StepTime:
    """Estimated seconds, which add up to ``total``.

    ``communication`` is the part that compute does not hide, and ``hidden`` the rest.
    """

    compute: float
    optimizer: float
    communication: float
    hidden: float
    hardware: Hardware

    @property
    def total(self) -> float:
        return self.compute + self.optimizer + self.communication

    def __str__(self) -> str:
        parts = (f"{name} {format_time(getattr(self, name))}" for name in _PARTS)
        return f"{format_time(self.total)} on {self.hardware.name} hardware ({', '.join(parts)})"


_PARTS = ("compute", "optimizer", "communication")


def estimate(step: PlannedStep, hardware: Hardware) -> StepTime:
    """Stages run as under GPipe, and reduce their gradients only once the pipeline has drained."""
    network, stages = _Network(step.mesh, hardware), range(step.mesh.stages)
    busy = [compute_time(step, hardware, stage) for stage in stages]
    recording = _recording(step) * hardware.op_time
    filling = sum(max(seconds - recording, 0) for seconds in sorted(busy)[:-1]) / step.microbatches
    compute = max(busy) + filling
    overlapping = max(_data_axes(step, network, stage) for stage in stages)
    overlapping += _servers(step, hardware)
    hidden = hardware.overlap * min(compute, overlapping) * (not step.mesh.staged)
    exposed = overlapping - hidden + _exchanges(step, network)
    exposed += _model_axes(step, network, busy.index(max(busy)))
    update = max(_optimizer(step, hardware, stage) for stage in stages)
    return StepTime(compute, update, exposed, hidden, hardware)


def kernel_time(work: KernelCounts, hardware: Hardware) -> float:
    products = work.flops / hardware.flops + work.half_flops / hardware.half_flops
    return _kernels(hardware, work.ops, products + work.touched / hardware.memory_bandwidth)


def _kernels(hardware: Hardware, launches: float, seconds: float) -> float:
    launching = launches * hardware.op_time
    return launching + seconds - hardware.overlap * min(launching, seconds)


def _recording(step: PlannedStep) -> float:
    """The launches that every trainer spends on its own batch, whichever ops it then runs."""
    return step.trace.work.ops * _PER_RECORDED_OP * (step.completion is not None) + _PER_STEP


def compute_time(step: PlannedStep, hardware: Hardware, stage: int) -> float:
    """A stage's forward and backward, and the copies into and out of buckets."""
    work, share, runs = step.work(stage), step.share(stage), step.microbatches
    read = {n for span in step.spans[stage] for n in span.reads} if step.mesh.staged else step.read
    weights = tiles = 0
    for info, _ in step.on_mesh:
        passes = (info.name in read) * (2 + step.trains(info)) * (info.kind == "dense")
        weights += passes * step.buckets.computed[info.name].nbytes
        tiles += passes * step.tile_bytes([info.name], step.buckets.computed)
    touched = max(work.touched - weights, 0) * share.activations
    touched += min(tiles, work.touched) * (2 * runs - 1)  # each further run also adds gradients up
    launches = work.ops * runs + _recording(step)
    for names, _, _ in step.reductions_of(stage):
        touched += 4 * step.tile_bytes(names, step.buckets.reduced)
        launches += _PER_GRADIENT * len(names)
    touched += sum(2 * step.gathered_bytes(bucket) * n for bucket, n in step.gathers_of(stage))
    cast = {name for name in step.target.resolved.cast if step.is_on(name, stage)}
    touched += 3 * sum(
        step.buckets.nbytes.get(info.name, 0)
        for info in step.params
        if info.name in cast and step.trains(info)
    )
    held_elsewhere = {*(name for name in step.buckets.tiles if step.is_on(name, stage)), *cast}
    held_elsewhere |= {info.name for info, _ in step.served}
    reads = sum(e.what == "read" and e.name in held_elsewhere for e in step.trace.events)
    launches += reads * _PER_INTERCEPTED_READ + len(held_elsewhere) * _PER_INTERCEPTED_TENSOR
    products = work.flops / hardware.flops + work.half_flops / hardware.half_flops
    return _kernels(
        hardware, launches, products * share.flops + touched / hardware.memory_bandwidth
    )


def _optimizer(step: PlannedStep, hardware: Hardware, stage: int) -> float:
    """The update of a trainer's own tensors, or of the busiest server's if that takes longer."""
    launches: dict[str, float] = defaultdict(float)
    touched: dict[str, float] = defaultdict(float)
    rank = step.ranks(stage)[0]
    for info in (info for info in step.params if step.is_on(info.name, stage)):
        if info.name not in step.states or not step.trains(info) or info.kind == "table":
            continue
        slots = step.state(info).per_element / info.itemsize
        used = step.touched_rows(info) / max(info.rows, 1) if info.kind == "sparse" else 1
        where = step.target.placements[info.name]
        if blocks := getattr(where, "blocks", None):
            geo = step.plan.ps_mode == "geo"
            parts = [("trainer0" if geo else b.device.worker, info.block_bytes(b)) for b in blocks]
        elif info in step.owners:
            parts = [("trainer0", info.nbytes // len(set(step.owners.values())))]
        else:
            parts = [
                ("trainer0", shards.elements(where, info.shape, step.mesh)[rank] * info.itemsize)
            ]
        for worker, size in parts:
            # SGD reads two tensors and writes one; each slot of state adds kernels of its own.
            launches[worker] += 1 + 3 * slots
            touched[worker] += (3 + 8 * slots) * size * min(1, used * step.mesh.size)
    rate = hardware.memory_bandwidth
    return max((_kernels(hardware, launches[w], touched[w] / rate) for w in touched), default=0.0)


class _Network:
    """Ring collectives. A ring that leaves its host is as slow as the network."""

    def __init__(self, mesh: Mesh, hardware: Hardware) -> None:
        self.mesh, self.hardware = mesh, hardware

    def along(self, axes: tuple[str, ...]) -> list[int]:
        return shards.groups(self.mesh, axes)[0].tolist()

    def ring(self, members: list[int], size: float, calls: float = 1, laps: int = 1) -> float:
        """``size`` is the whole tensors' bytes. An all-reduce takes two laps."""
        hardware, count = self.hardware, len(members)
        if count == 1 or not calls:
            return 0.0
        hosts = self._hosts(members)
        # The members on one host share out a ring's crossing between their network links.
        crossing = hardware.network_bandwidth * count / hosts
        bandwidth = hardware.bandwidth if hosts == 1 else min(hardware.bandwidth, crossing)
        hops = (count - hosts) * hardware.latency + (hosts - 1) * hardware.network_latency
        moving = size * (count - 1) / count / bandwidth
        return calls * (hardware.call_time + laps * hops) + laps * moving

    def exchange(self, members: list[int]) -> float:
        """A blocking exchange of small messages among the hosts' processes."""
        return ceil(log2(len(members))) * self.hardware.message_time(self._hosts(members) == 1)

    def _hosts(self, members: list[int]) -> int:
        return len({rank // (self.hardware.host_size or self.mesh.size) for rank in members})


def _data_axes(step: PlannedStep, network: _Network, stage: int) -> float:
    mesh, buckets, seconds = step.mesh, step.buckets, 0.0
    everyone = network.along(tuple(mesh.sizes))
    for bucket, times in step.gathers_of(stage):
        if not step.buckets.is_whole(bucket):
            members = network.along(buckets.data_axes[buckets.gathers[bucket][0]])
            seconds += times * network.ring(members, step.gathered_bytes(bucket))
    for names, scattered, summed in step.reductions_of(stage):
        size = step.tile_bytes(names, buckets.reduced)
        seconds += network.ring(network.along(scattered), size)
        seconds += network.ring(network.along(summed), size / mesh.count(scattered), laps=2)
    for info, _ in step.on_mesh:
        if info.kind == "sparse" and step.trains(info):
            size = (
                mesh.size
                * step.touched_rows(info)
                * buckets.reduced[info.name].nbytes
                // max(info.rows, 1)
            )
            seconds += network.ring(everyone, size, calls=3)
    return seconds


def _model_axes(step: PlannedStep, network: _Network, stage: int) -> float:
    """These lie on the critical path."""
    if step.completion is None and not step.target.resolved.experts:
        return 0.0
    seconds, group = _experts(step, network), network.along(step.mesh.model)
    taped = collectives(step.completion, step.ranks(stage)[0]) if step.completion else ()
    for op, members, label in taped:
        size = sum(sum(one) if isinstance(one, tuple) else one for _, one in label.tensors)
        if op == "send" and step.mesh.stage(members[0]) != step.mesh.stage(members[1]):
            seconds += network.ring(list(members), 2 * size)
        elif op == "send":  # one of an exchange with every peer
            seconds += network.ring(list(members), 2 * size, calls=1 / (len(group) - 1))
        else:
            seconds += network.ring(list(members), size, laps=2 if op == "all_reduce" else 1)
    for info, layout in step.ties():
        holders = [network.along((PP,))[index] for index in layout.stages]
        size = step.tile_bytes([info.name], step.buckets.reduced) * (stage in layout.stages)
        seconds += network.ring(holders, size, laps=2)
    for names in step.buckets.averages(info.name for info in step.own_gradients()):
        size = sum(step.buckets.reduced[name].nbytes for name in names)
        seconds += network.ring(group, size, laps=2)
    for (bucket, _), times in step.gathers.items():
        if step.buckets.is_whole(bucket):
            seconds += times * network.ring(group, step.gathered_bytes(bucket))
    return seconds


def _experts(step: PlannedStep, network: _Network) -> float:
    seconds = experts.meetings(step) * network.exchange(network.along(tuple(step.mesh.sizes)))
    for _, _, groups, sizes in experts.all_to_alls(step):
        count = len(sizes)  # a ring moves all but one member's share of what it is given
        busiest = max(sizes.sum(0).max(), sizes.sum(1).max()) * count / (count - 1)
        seconds += network.ring(groups[0].tolist(), float(busiest))
    for info, _, axes in experts.replicated(step):
        size = step.tile_bytes([info.name], step.buckets.reduced)
        seconds += network.ring(network.along(axes), size, laps=2)
    return seconds


def _exchanges(step: PlannedStep, network: _Network) -> float:
    """The step's blocking exchanges, the broadcast of buffers, and transfers to owners."""
    everyone = network.along(tuple(step.mesh.sizes))
    if not step.lockstep:
        return 0.0
    spread = sum(step.buffers.values()) / network.hardware.bandwidth * ceil(log2(len(everyone)))
    spread += network.hardware.call_time * (bool(step.buffers) and len(everyone) > 1)
    for info in step.owners:  # to its owner and back, one tensor at a time
        size = 3 * info.nbytes + 2 * info.numel * step.state(info).per_element
        spread += size / network.hardware.bandwidth + 5 * network.hardware.call_time
    return step.exchanges * network.exchange(everyone) + spread


def _servers(step: PlannedStep, hardware: Hardware) -> float:
    """A holder's link carries its exchanges with every trainer, and a trainer's all of its own."""
    loads: Counter[str] = Counter()
    messages = set()
    for exchange in served.exchanges(step):
        share = 1 if exchange.stages is None else len(exchange.stages) / step.mesh.stages
        loads[exchange.holder.worker] += round(exchange.bytes * share)
        apart = exchange.tensor if exchange.estimated or exchange.kind == "activation" else ""
        messages.add((exchange.holder.worker, exchange.phase, apart))
    if not loads:
        return 0.0
    near = hardware.host_size is None or len(step.workers.names) <= hardware.host_size
    local = hardware.server_bandwidth or hardware.bandwidth
    bandwidth = local if near else min(local, hardware.network_bandwidth)
    busiest = max(max(loads.values()) * step.mesh.size, loads.total())
    round_trip = 2 * (hardware.call_time + hardware.message_time(near))
    return busiest / bandwidth + len(messages) * round_trip
