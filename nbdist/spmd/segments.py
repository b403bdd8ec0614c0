"""Compiles a local program: each run of steps between two collectives is one graph.

A program is lowered for exact sizes. Its segments take those as arguments, so equal layers share a
graph, and so do programs that differ only in a length, once Dynamo has seen it change.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nbdist._torch.compiler import CompiledFunction, Compiler
from nbdist.spmd.graph import Context
from nbdist.spmd.instructions import Compute, Fetch, Instruction, Rejoin


@dataclass(eq=False)
class Segment(Instruction):
    """``needs`` has the results that each read leads to, if a backward might not reach it."""

    compiled: CompiledFunction
    functions: tuple[Callable[..., Any], ...]
    context: Context
    needs: dict[int, frozenset[int]]

    def run(self, tensors: list[Tensor], reached: set[int]) -> Any:
        if gated := [at for at in self.needs if tensors[at].requires_grad]:
            needs = [self.needs[at] for at in gated]
            passed = _DropUnreached.apply(reached, needs, *(tensors[at] for at in gated))
            for at, tensor in zip(gated, passed, strict=True):
                tensors[at] = tensor
        return self.compiled((self.functions, *tensors))


@dataclass(eq=False)
class Sum(Instruction):
    """The all-reduce that ends a `Compute` step."""

    function: Any


class _DropUnreached(torch.autograd.Function):
    """A compiled backward gives zeros where eager code gives none. AdamW tells them apart."""

    @staticmethod
    def forward(ctx: Any, reached: set[int], needs: Any, *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.reached, ctx.needs = reached, needs
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        pairs = zip(grads, ctx.needs, strict=True)
        return None, None, *(None if ctx.reached.isdisjoint(need) else g for g, need in pairs)


def segmented(
    steps: Sequence[Instruction],
    results: Sequence[int],
    differentiable: frozenset[int],
    usual: Context,
    compiler: Compiler,
    buckets: Mapping[str, int],
) -> list[Instruction]:
    """``steps``, with a `Segment` for each run that only computes.

    ``differentiable`` has the positions of the ``results`` that can get a gradient, and
    ``buckets`` the bucket of each tile that backward gathers again.
    """
    steps = list(_sums_apart(steps))
    leads_to = _results_reached(steps, results, differentiable)
    last_read = {slot: step for step in steps for slot in step.reads}
    found: list[Instruction] = []
    for context, run in _runs(steps, usual, buckets):
        if context is None or all(isinstance(step, Rejoin) or step.op.view for step in run):
            found += run
            continue
        written = [slot for step in run for slot in step.writes]
        inside, own = set(run), set(written)
        needs: dict[int, frozenset[int]] = {}
        for step in run:
            for slot in set(step.reads) - own:
                needs[slot] = needs.get(slot, frozenset()) | leads_to[step]
        reads = tuple(dict.fromkeys(s for step in run for s in step.reads if s not in own))
        writes = tuple(
            slot for slot in written if slot in results or last_read.get(slot, run[0]) not in inside
        )
        uncertain = {at: needs[s] for at, s in enumerate(reads) if needs[s] != differentiable}
        compiled = _compiled(run, reads, writes, context, compiler)
        segment = Segment(compiled, tuple(map(_function, run)), context, uncertain)
        segment.reads, segment.writes = reads, writes
        found.append(segment)
    return found


def _is_local(step: Instruction) -> bool:
    """Random ops are seeded one by one, and the shapes that a user's rule gives are checked."""
    if not isinstance(step, Compute):
        return isinstance(step, Rejoin)
    plain = step.op.entry.built_in and not step.op.signature.rule.random
    return plain and not (step.idle or step.own_sum or step.collectives(False))


def _sums_apart(steps: Sequence[Instruction]) -> Iterator[Instruction]:
    for step in steps:
        if isinstance(step, Compute) and len(step.collectives(False)) == 1 and not step.apart:
            local, total = replace(step), Sum(step.sum)
            local.reads, local.stacked, local.deferred = step.reads, step.stacked, True
            local.writes = total.reads = total.writes = step.writes
            yield from (local, total) if _is_local(local) else (step,)
        else:
            yield step


def _runs(
    steps: Sequence[Instruction], usual: Context, buckets: Mapping[str, int]
) -> Iterator[tuple[Context | None, list[Any]]]:
    """Runs of local steps with their modes, and other steps with None. Fetches move ahead.

    A run uses one bucket, so that backward asks for the buckets in the order of eager mode.
    """
    run: list[Instruction] = []
    context, fetched, bucket = usual, set[int](), None
    for step in steps:
        if isinstance(step, Fetch):
            if step.name in buckets:
                fetched.add(buckets[step.name])
                if buckets[step.name] != bucket and run:
                    yield context, run
                    run = []
                bucket = buckets[step.name]
            yield None, [step]
            continue
        computes = isinstance(step, Compute)
        wanted = step.op.context if isinstance(step, Compute) else context._replace(grad=usual.grad)
        if run and (wanted != context or not _is_local(step)):
            yield context, run
            run = []
        if _is_local(step):
            context = wanted
            run.append(step)
        else:
            yield None, [step]
        if computes:
            bucket, fetched = None if len(fetched) > 1 else bucket, set()
    if run:
        yield context, run


def _results_reached(
    steps: Sequence[Instruction], results: Sequence[int], differentiable: frozenset[int]
) -> dict[Instruction, frozenset[int]]:
    """For each step, the positions of the results whose gradient passes through it."""
    slots: dict[int, frozenset[int]] = {}
    nothing: frozenset[int] = frozenset()
    for at in differentiable:
        slots[results[at]] = slots.get(results[at], nothing) | {at}
    found = {}
    for step in reversed(steps):
        passes = not isinstance(step, Compute) or step.op.differentiable
        found[step] = nothing.union(*(slots.get(slot, ()) for slot in step.writes if passes))
        for slot in step.reads:
            slots[slot] = slots.get(slot, nothing) | found[step]
    return found


def _function(step: Any) -> Callable[..., Any]:
    if isinstance(step, Compute):
        step.shapes, step.kernel  # noqa: B018 (Dynamo is not to trace how these are worked out)
    return step.function  # type: ignore[no-any-return]


def _compiled(
    run: Sequence[Any], reads: Sequence[int], writes: Sequence[int], context: Context, by: Compiler
) -> CompiledFunction:
    """A function of the steps' functions and the tensors. Runs with the same ops share one."""
    names = {slot: f"v{number}" for number, slot in enumerate(reads)}
    lines = [f"def segment(functions, {', '.join(names.values())}):"]
    for number, step in enumerate(run):
        operands = ", ".join(names[slot] for slot in step.reads)
        names |= {slot: f"v{len(names) + offset}" for offset, slot in enumerate(step.writes)}
        outputs = "".join(f"{names[slot]}, " for slot in step.writes)
        lines.append(f"    {outputs}= as_tuple(functions[{number}]({operands}))")
    lines.append(f"    return {''.join(f'{names[slot]}, ' for slot in writes)}")
    source = "\n".join(lines)
    key = source, context, tuple(map(_kind, run))
    if key not in by.functions:
        namespace: dict[str, Any] = {"as_tuple": _as_tuple, "__name__": __name__}
        exec(compile(source, "<nbdist segment>", "exec"), namespace)
        by.functions[key] = CompiledFunction(by, namespace["segment"], "the split forward pass")
    return by.functions[key]


def _kind(step: Compute | Rejoin) -> Any:
    """What tells steps apart, but for sizes that may change between two batches."""
    if isinstance(step, Rejoin):
        return step.source, step.target, step.batches, step.added
    pairs = zip(step.op.operands, step.stacked, strict=True)
    operands = tuple((len(meta.shape), meta.dtype, meta.requires_grad, s) for meta, s in pairs)
    return step.op.entry, step.batches, step.apart, step.parts, operands


def _as_tuple(result: Any) -> Any:
    return (result,) if isinstance(result, Tensor) else result
