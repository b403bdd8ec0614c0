"""Infers parameters' layouts from the pins.

A cut spreads from a pinned dim through every op whose rule carries it, forwards and backwards,
until it is summed over or blocked. All the dims that it reaches are cut alike. Where an op needs
coarser units (whole heads) or segments (fused weights), the spread starts again with those.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nbdist.plan import Layout, Split
from nbdist.spmd.cuts import cut_label, fits, layout_for
from nbdist.spmd.graph import Graph, Op
from nbdist.spmd.rules.shapes import pin

Key = str | tuple[int, int]
"""A parameter's name, or a graph's number and one of its values."""

_SEGMENTS = (1, 3, 2, 4, 6)


@dataclass
class Spread:
    """What one cut reaches. ``paths`` has the op through which each parameter was reached."""

    dims: dict[Key, tuple[int, Split]] = field(default_factory=dict)
    labels: dict[int, tuple[str, Split]] = field(default_factory=dict)
    paths: dict[str, str] = field(default_factory=dict)
    blocked: int = 0
    coarser: int = 1


class Propagation:
    """``pinned`` parameters keep their axes, and ``fixed`` ones are left whole."""

    def __init__(
        self,
        graphs: Sequence[Graph],
        pinned: Mapping[str, Layout],
        fixed: Collection[str] = (),
    ) -> None:
        self.pinned, self.fixed = pinned, fixed
        self.calls: list[tuple[Op, tuple[Key, ...]]] = []
        self.shapes: dict[Key, tuple[int, ...]] = {}
        self.splits: dict[Key, dict[int, Split]] = defaultdict(dict)
        self.origins: dict[str, tuple[str, str]] = {}
        self._cuts: dict[int, dict[str, Split]] = defaultdict(dict)
        self._uses: dict[Key, list[tuple[int, int]]] = defaultdict(list)
        self._inputs: set[Key] = set()
        for number, graph in enumerate(graphs):
            keys: dict[int, Key] = {value: (number, value) for value in graph.metas}
            keys |= {s.value: s.name for s in graph.sources if s.name is not None}
            self._inputs |= {keys[s.value] for s in graph.sources if s.name is None}
            self.shapes |= {keys[value]: meta.shape for value, meta in graph.metas.items()}
            for op, operands, first in graph.nodes:
                tensors = tuple(
                    keys[v] for v in (*operands, *range(first, first + len(op.outputs)))
                )
                for position, key in enumerate(tensors):
                    self._uses[key].append((len(self.calls), position))
                self.calls.append((op, tensors))

    def run(self) -> None:
        """Spread the pins on parameters and then those on activations, in the forward's order."""
        names = (key for _, tensors in self.calls for key in tensors if isinstance(key, str))
        seeds: list[tuple[Key, str, Layout]] = [
            (name, name, self.pinned[name]) for name in dict.fromkeys(names) if name in self.pinned
        ]
        for op, tensors in self.calls:
            if op.entry.function is pin:
                _, layout, name = op.wire[1][0]
                seeds.append((tensors[1], name, layout))
        for key, name, layout in seeds:
            for dim, split in enumerate(layout.dims):
                if split.axes and dim not in self.splits[key]:
                    self.commit(self.best(key, dim, split.axes), name)

    def layout(self, name: str, ndim: int) -> Layout:
        if not self.splits[name]:
            return Layout.replicated(ndim)
        return Layout(tuple(self.splits[name].get(dim, Split()) for dim in range(ndim)))

    def commit(self, spread: Spread, origin: str) -> None:
        for key, (dim, split) in spread.dims.items():
            self.splits[key][dim] = split
        for call, (label, cut) in spread.labels.items():
            self._cuts[call][label] = cut
        for name, path in spread.paths.items():
            self.origins.setdefault(name, (origin, path))

    def best(self, key: Key, dim: int, axes: tuple[str, ...]) -> Spread:
        """The spread of a cut of this dim that is blocked least often."""
        size, best = self.shapes[key][dim], None
        for segments in _SEGMENTS:
            if size % segments or (segments > 1 and size == segments):
                continue
            split = Split(axes, segments)
            while (spread := self._spread(key, dim, split)).coarser > 1:
                split = replace(split, unit=split.unit * spread.coarser)
            # Segments are for fused weights. They must lead further, not merely stop sooner.
            if best is None or (
                len(spread.dims) > len(best.dims)
                and (spread.blocked < best.blocked or len(spread.paths) > len(best.paths))
            ):
                best = spread
            if not best.blocked:
                break
        assert best is not None
        return best

    def _spread(self, seed: Key, dim: int, split: Split) -> Spread:
        spread, todo = Spread({seed: (dim, split)}), [seed]
        units = self.shapes[seed][dim] // (split.segments * split.unit)
        while todo:
            key = todo.pop()
            dim, split = spread.dims[key]
            for call, position in self._uses[key]:
                op, tensors = self.calls[call]
                signature = op.signature
                dims = (*signature.operands, *signature.outputs)
                found = cut_label(signature, dims[position][dim], split)
                if found is not None and found[2] > 1 and units // found[2] > 1:
                    return Spread(coarser=found[2])
                if found is None or found[2] > 1 or not self._allows(op, dim, split):
                    spread.blocked += 1
                    continue
                label, cut, _ = found
                if call in spread.labels or not fits(signature, self._cuts[call], label, cut):
                    spread.blocked += spread.labels.get(call) != (label, cut)
                    continue
                spread.labels[call] = label, cut
                for other, labels in zip(tensors, dims, strict=True):
                    wanted = layout_for(signature, labels, {label: cut}).dims
                    at = next((index for index, one in enumerate(wanted) if one.axes), None)
                    if at is None or other in self._inputs:
                        continue
                    if other in spread.dims or not self._takes(other, at, wanted[at]):
                        spread.blocked += spread.dims.get(other) != (at, wanted[at])
                        continue
                    spread.dims[other] = at, wanted[at]
                    todo.append(other)
                    if isinstance(other, str):
                        spread.paths[other] = op.name
        return spread

    @staticmethod
    def _allows(op: Op, dim: int, split: Split) -> bool:
        return op.entry.function is not pin or op.wire[1][0][1].dims[dim].axes == split.axes

    def _takes(self, key: Key, dim: int, split: Split) -> bool:
        held = self.splits[key]
        if dim in held or any(a in other.axes for other in held.values() for a in split.axes):
            return False
        if isinstance(key, str) and key in self.pinned:
            return self.pinned[key].dims[dim].axes == split.axes
        return key not in self.fixed
