"""Views, indexing and concatenation."""

from collections.abc import Sequence
from math import gcd
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from nbdist.plan import Layout
from nbdist.spmd.rules.language import Operand, Rule, Shard
from nbdist.spmd.rules.registry import functions, rewrite, rule


def labels(ndim: int) -> list[str]:
    return [f"d{index}" for index in range(ndim)]


def without(x: Operand, dims: int | Sequence[int]) -> list[str]:
    """Labels for every dim of ``x`` but ``dims``, which stay whole."""
    whole = {dim % max(x.ndim, 1) for dim in ([dims] if isinstance(dims, int) else dims)}
    return ["_" if index in whole else label for index, label in enumerate(labels(x.ndim))]


def pin(x: Tensor, layout: Layout, name: str) -> Any:
    """The identity, recorded as an op whose result must have ``layout``."""
    if has_torch_function((x,)):
        return handle_torch_function(pin, (x,), x, layout, name)
    return x.view_as(x)


def whole(x: Tensor) -> Any:
    """A copy of a parameter, recorded so that it is gathered."""
    if has_torch_function((x,)):
        return handle_torch_function(whole, (x,), x)
    return x.clone()


@rule(pin, whole)
def _identity(x: Operand, *args: Any) -> Rule:
    return Rule({x: "..."}, "...", local=lambda shard, x, *args: x, flops=0)


@rule(*functions("view reshape flatten unflatten squeeze unsqueeze ravel"), results=True)
def _reshape(results: list[Operand], x: Operand, *args: Any, **kwargs: Any) -> Rule | None:
    if results[0].dtype != x.dtype:
        return None
    shapes = x.shape, results[0].shape
    dims: tuple[list[list[str]], ...] = tuple([[] for _ in shape] for shape in shapes)
    sizes = {}
    if all(shapes):  # a label of size 1 in front, along which batches can always be joined
        sizes["front"] = 1
        dims[0][0].append("front")
        dims[1][0].append("front")
    # Walk both shapes from the slowest dim, taking common factors while there are any.
    left, at = [list(shape) for shape in shapes], [0, 0]
    while True:
        for side in (0, 1):
            while at[side] < len(left[side]) and left[side][at[side]] == 1:
                at[side] += 1
        if at[0] == len(left[0]):
            break
        common = gcd(left[0][at[0]], left[1][at[1]])
        if common == 1:
            break
        label = f"f{len(sizes)}"
        sizes[label] = common
        for side in (0, 1):
            dims[side][at[side]].append(label)
            left[side][at[side]] //= common
    for side in (0, 1):
        for index, size in enumerate(left[side]):
            if size > 1:  # a remainder that only this side has
                dims[side][index].append(f"rest{side}.{index}")
                sizes[f"rest{side}.{index}"] = size
    rest = " ".join(label for label in sizes if label.startswith("rest"))
    source, target = ([tuple(dim) for dim in side] for side in dims)
    return Rule({x: source}, target, sizes=sizes, whole=rest, local=_local_reshape, flops=0)


def _local_reshape(shard: Shard, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x.reshape(shard.shapes[0])


@rule(*functions("expand broadcast_to"))
def _expand(x: Operand, *args: Any, **kwargs: Any) -> Rule:
    return Rule({x: "..."}, "...", local=lambda s, x, *a, **k: x.expand(s.shapes[0]), flops=0)


def _permuted(x: Operand, order: Sequence[int]) -> Rule:
    dims = labels(x.ndim)
    return Rule({x: dims}, [dims[index] for index in order], flops=0)


@rule(*functions("transpose swapaxes swapdims t"))
def _transpose(x: Operand, dim0: int = 0, dim1: int = -1) -> Rule:
    order = list(range(x.ndim))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permuted(x, order)


@rule(*functions("permute"))
def _permute(x: Operand, *order: Any, dims: Any = None) -> Rule:
    order = order if dims is None else (dims,)
    return _permuted(x, order[0] if order and not isinstance(order[0], int) else order)


@rule(Tensor.__getitem__, results=True)
def _index(results: list[Operand], x: Operand, index: Any) -> Rule | None:
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(item is None or item is ... or type(item) in (int, slice) for item in items):
        return Rule({}, ["_"] * results[0].ndim)
    at = items.index(...) if ... in items else len(items)
    used = sum(item is not None and item is not ... for item in items)
    items[at : at + 1] = [slice(None)] * (x.ndim - used)
    source: list[str] = []
    target: list[str] = []
    pieces: dict[int, tuple[int, int]] = {}  # item -> which of how many equal pieces it takes
    for position, item in enumerate(items):
        if item is None:
            target.append("_")
            continue
        label, size = f"d{len(source)}", x.shape[len(source)]
        if isinstance(item, int):
            source.append("_")
            continue
        if any(isinstance(end, Operand) for end in (item.start, item.stop, item.step)):
            return None
        start, stop, step = item.indices(size)
        length = stop - start
        if step != 1 or length < 1 or size % length or start % length:
            label = "_"
        elif length < size:
            pieces[position] = (len(target), start // length)
        source.append(f"m{position}*{label}" if position in pieces else label)
        target.append(label)

    def local(shard: Shard, x: Tensor, index: Any) -> Tensor:
        cut = list(items)
        for position, (dim, piece) in pieces.items():
            length = shard.shapes[0][dim]
            cut[position] = slice(piece * length, (piece + 1) * length)
        return x[tuple(cut)]

    # A whole dim may have been joined, and so be longer than an explicit stop.
    kept = iter(source)
    for position, item in enumerate(items):
        if item is not None and next(kept).startswith("d"):
            items[position] = slice(None)
    return Rule({x: source}, target, local=local, flops=0)


@rule(*functions("split chunk tensor_split"), results=True)
def _split(results: list[Operand], x: Operand, *args: Any, **kwargs: Any) -> Rule:
    dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
    if len({result.shape for result in results}) > 1:
        return Rule({x: without(x, dim)}, without(x, dim), flops=0)
    source, count = labels(x.ndim), len(results)
    source[dim] = f"m*{source[dim]}"

    def local(shard: Shard, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return x.chunk(count, dim)

    return Rule({x: source}, labels(x.ndim), local=local, flops=0)


@rule(*functions("unbind select"))
def _unbind(x: Operand, dim: int = 0, index: int = 0) -> Rule:
    dims = without(x, dim)
    return Rule({x: dims}, [label for label in dims if label != "_"], flops=0)


@rule(*functions("cat concat"))
def _cat(tensors: Sequence[Operand], dim: int = 0) -> Rule:
    if len({tensor.shape for tensor in tensors}) > 1:
        dims = without(tensors[0], dim)
        return Rule(dict.fromkeys(tensors, dims), dims)
    dims, target = labels(tensors[0].ndim), labels(tensors[0].ndim)
    target[dim] = f"m*{target[dim]}"
    return Rule(dict.fromkeys(tensors, dims), target, whole="m")


@rule(torch.stack)
def _stack(tensors: Sequence[Operand], dim: int = 0) -> Rule:
    dims, target = labels(tensors[0].ndim), labels(tensors[0].ndim)
    target.insert(dim % (len(dims) + 1), "_")
    return Rule(dict.fromkeys(tensors, dims), target)


@rule(Tensor.repeat)
def _repeat(x: Operand, *counts: Any) -> Rule:
    counts = counts if isinstance(counts[0], int) else tuple(counts[0])
    dims = [label if n == 1 else "_" for label, n in zip(labels(len(counts)), counts, strict=True)]
    added = len(counts) - x.ndim
    return Rule({x: dims[added:]}, ["_"] * added + dims[added:])


@rule(*functions("repeat_interleave"))
def _repeat_interleave(x: Operand, repeats: Any, dim: int | None = None, **kw: Any) -> Rule | None:
    if dim is None or not isinstance(repeats, int) or kw:
        return None
    target = labels(x.ndim)
    target[dim] += "*r"
    return Rule({x: labels(x.ndim)}, target, whole="r")


@rule(*functions("pad"))
def _pad(x: Operand, pad: Sequence[int], *args: Any, **kwargs: Any) -> Rule:
    dims = without(x, range(x.ndim - len(pad) // 2, x.ndim))
    return Rule({x: dims}, dims)


@rule(*functions("tril triu"))
def _triangle(x: Operand, diagonal: int = 0) -> Rule:
    return Rule({x: "... _ _"}, "... _ _")


@rule(*functions("flip"))
def _flip(x: Operand, *flipped: Any, dims: Any = None) -> Rule:
    flipped = flipped if dims is None else (dims,)
    kept = without(x, flipped if isinstance(flipped[0], int) else flipped[0])
    return Rule({x: kept}, kept)


@rule(*functions("roll"))
def _roll(x: Operand, shifts: Any, dims: Any = None) -> Rule:
    kept = without(x, range(x.ndim) if dims in (None, (), []) else dims)
    return Rule({x: kept}, kept)


@rule(*functions("index_select"))
def _index_select(x: Operand, dim: int, index: Operand) -> Rule:
    return Rule({x: without(x, dim)}, without(x, dim))


@rule(*functions("gather"))
def _gather(x: Operand, dim: int, index: Operand) -> Rule:
    differing = [i for i, (a, b) in enumerate(zip(x.shape, index.shape, strict=True)) if a != b]
    dims = without(x, [dim, *differing])
    return Rule({x: dims, index: dims}, dims)


@rule(F.one_hot)
def _one_hot(x: Operand, num_classes: int = -1) -> Rule | None:
    """Without ``num_classes``, the values decide the shape."""
    return Rule({x: labels(x.ndim)}, [*labels(x.ndim), "_"]) if num_classes > 0 else None


@rewrite(torch.cat, torch.concat)
def _drop_empty(tensors: Sequence[Tensor], dim: int = 0, **kwargs: Any) -> Any:
    """`torch.cat` ignores tensors of shape (0,), but for their type. Caches start from one."""
    kept = [tensor for tensor in tensors if tensor.shape != (0,)]
    if kwargs or len(kept) in (0, len(tensors)) or len({t.dtype for t in tensors}) > 1:
        return NotImplemented
    return torch.cat(kept, dim)


@rewrite(*functions("narrow"))
def _narrow(x: Tensor, dim: int, start: Any, length: int) -> Any:
    if not isinstance(start, int) or not 0 <= start <= start + length <= x.shape[dim]:
        return NotImplemented
    return x[(slice(None),) * (dim % x.ndim) + (slice(start, start + length),)]


@rewrite(*functions("movedim moveaxis"))
def _movedim(x: Tensor, source: Any, destination: Any) -> Any:
    order = (
        torch.empty(tuple(range(2, x.ndim + 2)), device="meta").movedim(source, destination).shape
    )
    return x.permute([size - 2 for size in order])


rewrite(Tensor.view_as)(lambda x, other: x.view(other.shape))
rewrite(Tensor.reshape_as)(lambda x, other: x.reshape(other.shape))
rewrite(Tensor.expand_as)(lambda x, other: x.expand(other.shape))
rewrite(Tensor.T.__get__)(lambda x: x.permute(list(range(x.ndim))[::-1]))  # type: ignore
rewrite(Tensor.mT.__get__)(lambda x: x.transpose(-2, -1))  # type: ignore
