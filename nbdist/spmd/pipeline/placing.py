"""From a dry run: whether a plan's cuts can work, and which stages hold each parameter."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise

from nbdist.plan import PlanError
from nbdist.spmd.trace import GraphTrace

Stages = Mapping[str, tuple[int, ...]]


def check_cuts(trace: GraphTrace, cuts: Sequence[str]) -> None:
    for earlier, later in pairwise(trace.entered):
        if earlier > later:
            first, second = cuts[earlier - 1], cuts[later - 1]
            raise PlanError(
                f"{first} runs before {second}, but comes after it in stages. List the modules "
                "in the order in which they run.",
                "stages",
                first,
            )
    if trace.partial:
        return
    for stage, name in enumerate(cuts, 1):
        if stage not in trace.entered:
            raise PlanError(
                f"No stage can begin at {name}: the forward pass never calls it for the example. "
                "Name a module that always runs, and is called as module(...).",
                "stages",
                name,
            )
    busy = {graph.mark_of[node.first].stage for graph in trace.graphs for node in graph.live}
    for stage in sorted(set(range(len(cuts) + 1)) - busy):
        start = f"from {cuts[stage - 1]} " if stage else ""
        stop = f"up to {cuts[stage]}" if stage < len(cuts) else "on"
        cause = "".join(f" Note that {fallback}." for fallback in list(trace.fallbacks)[:1])
        raise PlanError(
            f"Stage {stage} would have nothing to compute: no op {start}{stop} can run on a stage. "
            f"Move the cut, or use fewer stages.{cause}",
            "stages",
            cuts[min(stage, len(cuts) - 1)],
        )


def stages_of_parameters(trace: GraphTrace, guessed: Stages, split: Collection[str]) -> Stages:
    """Those whose ops read it, or else the ``guessed`` ones, which only dense parameters have.

    One that only eager code reads is left out, unless it is ``split``: all trainers need it whole.
    """
    readers: dict[str, set[int]] = {}
    for graph in trace.graphs:
        names = {source.value: source.name for source in graph.sources if source.name}
        for node in graph.live:
            for name in filter(None, map(names.get, node.operands)):
                readers.setdefault(name, set()).add(graph.mark_of[node.first].stage)
    return {
        name: tuple(sorted(readers.get(name, guess)))
        for name, guess in guessed.items()
        if name in readers or name in split or name not in trace.eager_reads
    }


def reason(name: str, stages: Stages, trace: GraphTrace) -> str:
    """A sentence to add to the reason for a layout."""
    if name not in stages:
        return ""
    where = f"stage{'s' * (len(stages[name]) > 1)} {' and '.join(map(str, stages[name]))}"
    why = "where it is read" if name in trace.reads else "by the order of the modules"
    return f" It is held only by {where}, {why}."
