"""Plays a step's events and its schedule, to find the most that a trainer holds at once.

That is beside its weights and optimizer state: activations, gathered buckets, casts, gradients as
they come, and the flat buffers that they travel in. The step starts with no gradients.
"""

from collections import Counter
from collections.abc import Mapping
from itertools import repeat

from nbdist.planner import shards
from nbdist.planner.step import PlannedStep
from nbdist.planner.trace import Event


def of_passes(step: PlannedStep, other_gradients: Mapping[str, int]) -> int:
    """``other_gradients`` are the bytes of those that the trainer keeps but does not reduce."""
    return _Playback(step, other_gradients).run()


def of_stage(step: PlannedStep, stage: int) -> int:
    """A stage has all its tiles and their gradients at once, and reduces only after backward."""
    buckets, cast = step.buckets, step.target.resolved.cast
    read = {name for span in step.spans[stage] for name in span.reads}
    tiles = gradients = 0
    for info, _ in step.on_mesh:
        own = step.is_on(info.name, stage)
        if info.kind == "dense" and (own or info.name in read):
            size = step.tile_bytes([info.name], buckets.computed)
            copied = info.name in buckets.tiles or (info.name in cast and info.requires_grad)
            tiles += size * (copied or not own)
            gradients += buckets.nbytes[info.name] * step.trains(info)
    flat = sum(step.tile_bytes(one.names, buckets.reduced) for one in step.reductions_of(stage))
    return gradients + max(tiles + stage_activations(step, stage), flat)


def stage_activations(step: PlannedStep, stage: int) -> int:
    """What every microbatch keeps for backward, and what one needs besides while it runs."""
    if not (spans := step.spans[stage]):
        return 0
    first = next(iter(step.trace.calls.get(spans[0].module, ())), None)
    kept = max(spans[-1].after - spans[0].before, 0) + (first.inputs if first else 0)
    besides = max(max(span.most for span in spans) - spans[-1].after, 0)
    return round((kept + besides / step.microbatches) * step.share(stage).activations)


class _Playback:
    """It follows `nbdist.sharding.gather`, `reduce` and `precision`, for rank 0."""

    def __init__(self, step: PlannedStep, other_gradients: Mapping[str, int]) -> None:
        self._step, self._buckets, self._others = step, step.buckets, other_gradients
        self._held = self._peak = self._position = 0
        self._arriving: dict[int, int] = {}
        """The flat buffers of gathers that are under way."""
        self._scattering = 0
        self._results: list[tuple[int, int]] = []
        """For each reduction, the bytes that handing it over adds, and those that it then frees."""
        self._due = Counter(event.name for event in step.trace.events if event.what == "grad")
        self._graded: set[str] = set()
        self._own = {info.name for info in step.own_gradients()}
        params, cast = self._buckets.params, step.target.resolved.cast
        self._cast = {n for n in cast & params.keys() if params[n][0].requires_grad}
        self._cast -= self._buckets.tiles.keys()
        self._casts: dict[str, int] = {}
        """The casts that exist, each with how many of autograd's saved tensors hold it."""
        self._unswept = 0
        self._pushing: Counter[str] = Counter()
        """The casts of a gradient that are made on its way to a server."""
        for info, placement in step.served:
            if info.kind == "dense" and placement.module is None:
                sent = info.reduced(step.plan)
                self._pushing[info.name] += info.nbytes * (info.name in cast)
                self._pushing[info.name] += sent.nbytes * (sent is not info)

    def run(self) -> int:
        step, share, levels = self._step, self._step.share(0).activations, self._step.trace.levels
        for event, level in zip(step.trace.events, levels or repeat(0), strict=False):
            whole = tile = 0
            if event.what == "grad" and event.name in self._buckets.params and level:
                # The trace has just made this gradient, and whole.
                whole = min(level, self._buckets.computed[event.name].nbytes)
                tile = whole if event.name in self._own else self._tile(event.name, computed=True)
            self._note(round((level - whole) * share) + tile)
            if event.at in step.uses:
                self._play_use(round(level * share))
            if event.name in self._cast:
                self._follow_cast(event)
            if event.what == "grad":
                self._note(round((level - whole) * share) + self._pushing[event.name])
                self._take_gradient(event.name)
                self._play_reductions(round((level - whole) * share))
        self._note(round(levels[-1] * share) if levels else 0)
        self._finish()
        return self._peak

    def _note(self, besides: int = 0) -> None:
        self._peak = max(self._peak, self._held + besides)

    def _tile(self, name: str, computed: bool) -> int:
        buckets = self._buckets
        return self._step.tile_bytes([name], buckets.computed) if computed else buckets.nbytes[name]

    def _play_use(self, activations: int) -> None:
        """Up to the next use, and the prefetch that follows it."""
        step, used = self._step, False
        while self._position < len(step.schedule):
            op, _, target, _ = step.schedule[self._position]
            if used and op != "gather":
                return
            self._position += 1
            if op == "gather":
                size = step.gathered_bytes(target)
                self._arriving[target] = size * (len(self._buckets.gathers[target]) > 1)
                self._held += size + self._arriving[target]
                self._note(activations)
            elif op == "use":
                self._held -= self._arriving.pop(target, 0)
                used = True
            elif op == "free":
                self._held -= step.gathered_bytes(target)
            else:
                self._reduce(target, activations)

    def _play_reductions(self, activations: int) -> None:
        while self._position < len(self._step.schedule):
            op, _, names, _ = self._step.schedule[self._position]
            if op != "reduce" or any(self._due[name] for name in names):
                return
            self._position += 1
            self._reduce(names, activations)

    def _take_gradient(self, name: str) -> None:
        self._due[name] -= 1
        if name in self._graded:
            return
        self._graded.add(name)
        if name in self._others:
            self._held += self._others[name]
        elif name in self._own:
            self._held += self._buckets.params[name][0].nbytes
        elif name in self._buckets.params:
            self._held += self._tile(name, computed=False)

    def _reduce(self, names: tuple[str, ...], activations: int) -> None:
        step, buckets = self._step, self._buckets
        tiles = sum(buckets.nbytes[name] for name in names)
        flat = step.tile_bytes(names, buckets.reduced)
        kept = tiles  # as the trainer stores the result
        if buckets.data_axes[names[0]]:
            kept = sum(self._shard(name) for name in names)
            result = kept * flat // max(tiles, 1)
            if not buckets.holds_all_grads:
                self._held, self._scattering = self._held - self._scattering, 0
            in_place = len(names) == 1 and flat == tiles
            self._held += flat * (not in_place) + result
            self._note(activations)
            self._scattering += flat + tiles * (len(names) > 1)
            self._held -= tiles * (len(names) == 1 and not in_place)
            self._results.append((kept * (flat != tiles), result * (flat != tiles)))
        else:
            self._held += flat
            self._note(activations)
            self._results.append((kept * (flat != tiles), tiles + flat * (flat != tiles)))

    def _shard(self, name: str) -> int:
        info, layout = self._buckets.params[name]
        return int(shards.elements(layout, info.shape, self._step.mesh)[0]) * info.itemsize

    def _follow_cast(self, event: Event) -> None:
        name, casts = event.name, self._casts
        if event.what == "read" and name not in casts:
            self._unswept += self._buckets.nbytes[name]
            if self._unswept > self._buckets.cast_limit:
                self._unswept = 0
                self._drop_casts([one for one, saves in casts.items() if not saves])
            casts[name] = int(event.phase == "backward")  # a checkpoint saves what it reads again
            self._held += self._tile(name, computed=True)
        elif event.what == "save" and name in casts:
            casts[name] += 1
        elif event.what == "grad" and name in casts and self._due[name] == 1:
            self._drop_casts([name])

    def _drop_casts(self, names: list[str]) -> None:
        for name in names:
            del self._casts[name]
            self._held -= self._tile(name, computed=True)

    def _finish(self) -> None:
        """As backward ends, eager code's gradients are averaged and all results handed over."""
        step, buckets = self._step, self._buckets
        for op, _, names, _ in step.schedule[self._position :]:
            if op == "reduce":
                self._reduce(names, 0)
        for names in buckets.averages(self._own):
            self._note(sum(buckets.reduced[name].nbytes for name in names))
        self._held -= sum(buckets.params[n][0].nbytes - buckets.nbytes[n] for n in self._own)
        for names in buckets.reductions(info.name for info in step.own_gradients()):
            self._reduce(names, 0)
        self._held -= self._scattering
        for added, freed in self._results:
            self._note(added)
            self._held += added - freed
