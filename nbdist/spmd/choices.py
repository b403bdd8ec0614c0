"""For one op: which labels to cut, and along which label to join the trainers' batches."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from nbdist.plan import Layout, Mesh, Split
from nbdist.spmd.cuts import Cuts, canonical, cut_label, fits, layout_for
from nbdist.spmd.graph import Op
from nbdist.spmd.instructions import STACKED, Form
from nbdist.spmd.rules.language import Dim, Signature
from nbdist.spmd.rules.shapes import pin


class Need(NamedTuple):
    """How an op wants an operand. Its gradient must be summed over the ``shared`` axes."""

    form: Form
    shared: tuple[str, ...]
    stretch: tuple[int, int] | None = None  # the size of the joined dim, and the dims to add


class Choice(NamedTuple):
    cuts: Cuts
    needs: tuple[Need, ...]
    outputs: tuple[Form, ...]


@lru_cache(maxsize=16384)
def choose(op: Op, forms: tuple[Form, ...], mesh: Mesh, batches: int) -> Choice:
    """Keep as many of the operands' cuts as agree; among those that don't, move fewest bytes."""
    signature = op.signature
    if op.entry.function is pin:
        layout = _pinned(op.wire[1][0][1], forms[0].layout, op.outputs[0].shape, mesh)
        join = forms[0].join
        kept = join is None or (join != STACKED and not layout.dims[join].axes)
        form = Form(layout, join if kept else STACKED)
        return Choice({}, (Need(form, ()),), (form,))
    offers = []
    for dims, form in zip(signature.operands, forms, strict=True):
        for dim, split in zip(dims, form.layout.dims, strict=True):
            found = cut_label(signature, dim, split) if split.axes else None
            if found is not None and found[2] == 1:
                offers.append(found[:2])
    options = [_compatible(signature, [first, *offers]) for first in offers] or [{}]
    cuts = min(options, key=lambda cuts: _cost(op, forms, cuts, mesh, batches))

    layouts = [
        canonical(layout_for(signature, dims, cuts), meta.shape, mesh)
        for dims, meta in zip(
            (*signature.operands, *signature.outputs), (*op.operands, *op.outputs), strict=True
        )
    ]
    joins, stretches = _joins(op, forms, cuts)
    wanted = [Form(*pair) for pair in zip(layouts, joins, strict=True)]
    needs = []
    for index, meta in enumerate(op.operands):
        trained = op.differentiable and meta.requires_grad
        shared = _shared(op, index, cuts, layouts[index], mesh) if trained else ()
        needs.append(Need(wanted[index], shared, stretches.get(index)))
    return Choice(cuts, tuple(needs), tuple(wanted[len(forms) :]))


def _pinned(pinned: Layout, held: Layout, shape: tuple[int, ...], mesh: Mesh) -> Layout:
    pairs = zip(pinned.dims, held.dims, strict=True)
    return canonical(Layout(tuple(h if h.axes == p.axes else p for p, h in pairs)), shape, mesh)


def _compatible(signature: Signature, offers: list[tuple[str, Split]]) -> dict[str, Split]:
    cuts: dict[str, Split] = {}
    for label, cut in offers:
        if fits(signature, cuts, label, cut):
            cuts[label] = cut
    return cuts


def _shared(op: Op, index: int, cuts: Cuts, layout: Layout, mesh: Mesh) -> tuple[str, ...]:
    skipped = op.signature.summed if index == op.signature.bias else ()
    used = {axis for label, cut in cuts.items() if label not in skipped for axis in cut.axes}
    return tuple(axis for axis in mesh.sizes if axis in used and axis not in layout.axes)


def _cost(op: Op, forms: tuple[Form, ...], cuts: Cuts, mesh: Mesh, batches: int) -> float:
    """Roughly the bytes that one trainer receives, forward and backward.

    It ignores ``requires_grad``, so that a checkpoint's two runs choose alike and drop out alike.
    """

    def piece(layout: Layout) -> float:
        return 1 / mesh.count(layout.axes)

    def ring(axes: tuple[str, ...] | list[str]) -> float:
        return 2 - 2 / mesh.count(axes)

    signature, total = op.signature, 0.0
    for index, (meta, form) in enumerate(zip(op.operands, forms, strict=True)):
        size = meta.nbytes * (1 if form.join is None else batches)
        layout = canonical(layout_for(signature, signature.operands[index], cuts), meta.shape, mesh)
        pairs = list(zip(layout.dims, form.layout.dims, strict=True))
        kept = piece(layout) / prod(mesh.count(old.axes) for new, old in pairs if new != old)
        total += size * (piece(layout) - kept + piece(form.layout) - kept)
        total += size * piece(layout) * ring(_shared(op, index, cuts, layout, mesh))
    summed = [axis for label in signature.summed if label in cuts for axis in cuts[label].axes]
    size = op.outputs[0].nbytes * (batches if any(f.join is not None for f in forms) else 1)
    return total + size * piece(layout_for(signature, signature.outputs[0], cuts)) * ring(summed)


def _joins(
    op: Op, forms: tuple[Form, ...], cuts: Cuts
) -> tuple[list[int | None], dict[int, tuple[int, int]]]:
    """The join of each operand and output. With no label to join along, it runs once a batch."""
    signature, random = op.signature, op.signature.rule.random
    varying = [index for index, form in enumerate(forms) if form.join is not None]
    if not varying and not random:
        return [None] * (len(forms) + len(op.outputs)), {}
    held = [
        label
        for index in sorted(varying, key=lambda index: -op.operands[index].nbytes)
        for label in signature.operands[index][max(forms[index].join or 0, 0) :][:1] or [()]
    ]
    preferred = [label for dim in held for label in dim if label in signature.free]
    for label in dict.fromkeys([*preferred, *signature.free]):
        if (found := _join_along(op, varying, cuts, label)) is not None:
            return found
    operands = [STACKED if index in varying else None for index in range(len(forms))]
    return [*operands, *[STACKED] * len(op.outputs)], {}


def _join_along(
    op: Op, varying: list[int], cuts: Cuts, label: str
) -> tuple[list[int | None], dict[int, tuple[int, int]]] | None:
    signature = op.signature

    def leads(dim: Dim) -> bool:
        slower = dim[: dim.index(label)]
        return cuts.keys().isdisjoint(dim) and all(signature.sizes[one] == 1 for one in slower)

    joins: list[int | None] = []
    for dims in (*signature.operands, *signature.outputs):
        at = next((index for index, dim in enumerate(dims) if label in dim), None)
        if at is not None and not leads(dims[at]):
            return None
        joins.append(at)
    stretches, size = {}, op.outputs[-1].shape[joins[-1] or 0]
    for index in varying:
        if joins[index] is None:
            at = signature.stretch[index].get(label)
            if at is None:
                return None
            joins[index], stretches[index] = max(at, 0), (size, max(-at, 0))
    return joins, stretches
