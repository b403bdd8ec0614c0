"""Find the plan with the shortest estimated step within a memory limit.

The constraints, and where each is kept:

- The user's pins stand: `Space` only adds entries for other parameters, before the user's.
- The plan is one that a job accepts: `Study.complete` is the job's own validation.
- No device's estimated peak is over the limit: `_Evaluator.by_size` shards just enough, and `run`
  works the winner out again from its written plan.

Meshes and model-axis splits are few, and are enumerated. Each pipeline costs a trace, so it is
weighed only if its idle time alone would not make it slower than the best plan that fits. Along
data axes, every tensor trades bytes sent for memory at one rate, so taking the largest first is as
good as a solver. Where the limit rules out the fastest plan, the search is made again with the
model's blocks recomputed.
"""

from __future__ import annotations

import math
import re
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from numbers import Real
from typing import TYPE_CHECKING, Any

from nbdist.job.survey import Target
from nbdist.plan import ParamInfo, Plan, PlanError, Workers
from nbdist.planner import balancing, memory, recomputing, space
from nbdist.planner.explanation import Explanation
from nbdist.planner.hardware import Hardware
from nbdist.planner.pages import Page, PageTable, mesh_text
from nbdist.planner.timing import StepTime, estimate, format_time
from nbdist.traffic import format_bytes

if TYPE_CHECKING:
    from nbdist.planner.study import Study

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_MOST_SIZE_CLASSES = 5
_MOST_SHOWN = 10
_WORTH_RECOMPUTING = 0.05
"""The share of a step's time that the limit has to cost before recomputation is weighed."""


@dataclass(eq=False)
class Candidate:
    """One plan that was weighed. ``verdict`` says why it won or lost."""

    title: str
    time: StepTime
    peak: int
    _write: Callable[[], Plan] = field(repr=False)
    verdict: str = ""

    @cached_property
    def plan(self) -> Plan:
        return self._write()


@dataclass(frozen=True, repr=False)
class Search:
    """What `nbdist.search` returns. ``candidates`` starts with the winner, then goes by time."""

    explanation: Explanation
    candidates: Sequence[Candidate]
    limit: int | None

    @property
    def plan(self) -> Plan:
        """The winner."""
        return self.explanation.plan

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()

    def _page(self) -> Page:
        within = "" if self.limit is None else f", within {format_bytes(self.limit)} a device"
        hardware, count = self.explanation.hardware.name, len(self.candidates)
        winner = self.candidates[0]
        faster = [one for one in self.candidates[1:] if one.time.total < winner.time.total]
        shown = [winner, *faster[:3], *self.candidates[1 + len(faster) :]][:_MOST_SHOWN]
        rows = [
            (c.title, format_time(c.time.total), format_bytes(c.peak), c.verdict) for c in shown
        ]
        more = count - len(shown)
        return Page(
            f"Estimates for {count} plan{'s' * (count > 1)} on {hardware} hardware{within}",
            [
                PageTable(("plan", "step", "peak", "verdict"), "<>><", rows),
                [f"... and {more} more in .candidates"] * bool(more),
            ],
        )


def run(study: Study, workers: Workers, limit: Any, pins: Any, hardware: Any) -> Search:
    hardware = study.hardware(hardware, workers)
    limit = hardware.memory if limit is None else read_size(limit)
    choices = space.Space(study, workers, pins, hardware)
    evaluator = _Evaluator(study, workers, hardware, math.inf if limit is None else limit, choices)
    candidates = evaluator.candidates()
    if not candidates:
        raise choices.refusal or PlanError("No mesh fits these pins.")
    fitting = (one.time.total for one in candidates if one.peak <= evaluator.limit)
    fastest = min(one.time.total for one in candidates)
    if min(fitting, default=math.inf) > (1 + _WORTH_RECOMPUTING) * fastest:
        candidates += evaluator.recomputing(pins)
    candidates.sort(key=lambda one: one.time.total)
    for winner in candidates:
        if winner.peak > evaluator.limit:
            continue
        explanation = study.explain(winner.plan, workers, hardware)
        winner.peak = explanation.peak
        if winner.peak <= evaluator.limit:
            for one in candidates:
                one.verdict = _verdict(one, winner, evaluator.limit)
            candidates.remove(winner)
            return Search(explanation, (winner, *candidates), limit)
    least = min(candidates, key=lambda one: one.peak)
    held = study.explain(least.plan, workers, hardware)
    state = max(sum(row.values()) for row in held.memory.values())
    raise PlanError(
        f"No plan fits in {format_bytes(evaluator.limit)} a device. The least memory that would do "
        f"is {format_bytes(held.peak)} ({held.peak} bytes), with {least.title}; "
        f"{format_bytes(state)} of it is parameters, gradients and optimizer state. Raise the "
        "limit, add workers, use a smaller batch, or set param_dtype or recompute in pins."
    )


def read_size(size: Any) -> int:
    """Bytes, from a number or from text such as "2GiB" or "500 MB"."""
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        count = float(number) * (1024 if binary else 1000) ** power
    else:
        count = float(size) if isinstance(size, Real) and not isinstance(size, bool) else 0
    if not 1 <= count < math.inf:
        raise PlanError(f'memory is {size!r}. Give a number of bytes, or text such as "2GiB".')
    return int(count)


class _Evaluator:
    def __init__(
        self, study: Study, workers: Workers, hardware: Hardware, limit: float, choices: space.Space
    ) -> None:
        self._study, self._workers, self._hardware = study, workers, hardware
        self.limit, self._choices = limit, choices

    def candidates(self) -> list[Candidate]:
        found = [one for base in self._choices.bases() for one in self.evaluate(base)]
        compute = min((one.time.compute for one in found), default=0.0)
        staged: list[Candidate] = []
        for depth in self._choices.depths:
            best, idle = self._fastest(found + staged), (depth - 1) / balancing.MOST_PARTS / depth
            if best is not None and best.time.total <= compute * (1 + idle):
                break
            staged += self._pipelines(depth)
        if (best := self._fastest(staged)) is not None:
            study, given = self._study, (self._workers, self._hardware)
            if (plan := balancing.in_microbatches(study, best.plan, *given)) != best.plan:
                title = f"{best.title}, {plan.microbatches} microbatches"
                tuned = study.explain(plan, *given)
                staged.append(Candidate(title, tuned.time, tuned.peak, lambda: plan))
        return found + staged

    def _pipelines(self, depth: int) -> list[Candidate]:
        def cut(memory: bool) -> list[Candidate]:
            bases = self._choices.pipelines(depth, memory)
            return [one for base in bases for one in self.evaluate(base)]

        found = cut(memory=False)
        return found + cut(memory=True) if found and found[0].peak > self.limit else found

    def _fastest(self, candidates: Sequence[Candidate]) -> Candidate | None:
        fitting = (one for one in candidates if one.peak <= self.limit)
        return min(fitting, key=lambda one: one.time.total, default=None)

    def evaluate(self, base: space.Base) -> list[Candidate]:
        hybrid = base.along == ("shard",) and base.pins.data == ("dp", "shard")
        found = [] if hybrid else [self._candidate(base, base.place, base.target, ())]
        if base.along:
            order = space.shardable(self._choices.free)
            found += self.by_size(base, order, "sharded", partial(space.sharded, base))
        if self._workers.servers and base.target.completion is None and not hybrid:
            dense = [info for info in self._choices.free if info.kind == "dense"]
            order = sorted(dense, key=lambda info: -info.nbytes)
            found += self.by_size(base, order, "on the servers", partial(self._served, base))
        return found

    def recomputing(self, pins: Any) -> list[Candidate]:
        """The candidates with all blocks recomputed, and the best with as few as it needs."""
        study, resolved = self._study, self._choices.resolved
        if (
            resolved.plan.recompute
            or not study.can_split
            or not study.trace_under(resolved.policy).activations
        ):
            return []
        if not (blocks := recomputing.blocks_of(study.model, resolved.run)):
            return []
        names = recomputing.written(blocks, study.modules)
        choices = space.Space(study, self._workers, pins, self._hardware, names)
        again = _Evaluator(study, self._workers, self._hardware, self.limit, choices)
        try:
            found = again.candidates()
        except PlanError:  # such as a block that changes its input
            return []
        if (best := self._fastest(found)) is not None:
            found += self._fewest(best, blocks)
        for one in found:
            one.title += "" if one.title.endswith("recomputed") else ", all blocks recomputed"
        return found

    def _fewest(self, best: Candidate, blocks: Sequence[str]) -> list[Candidate]:
        """The first blocks hold their activations longest."""

        @cache
        def first(count: int) -> Candidate:
            plan = best.plan.replace(
                recompute=recomputing.written(blocks[:count], self._study.modules)
            )
            found = self._study.explain(plan, self._workers, self._hardware)
            title = f"{best.title}, {count} of {len(blocks)} blocks recomputed"
            return Candidate(title, found.time, found.peak, lambda: plan)

        count = bisect_left(range(len(blocks)), True, 1, key=lambda n: first(n).peak <= self.limit)
        return [first(count)] if count < len(blocks) else []

    def by_size(
        self,
        base: space.Base,
        order: Sequence[ParamInfo],
        how: str,
        move: Callable[[Sequence[ParamInfo]], tuple[Mapping[str, Any], Target]],
    ) -> list[Candidate]:
        """Move all of ``order``, its larger size classes, and the fewest tensors that fit."""

        @cache
        def fits(count: int) -> bool:
            step = self._study.step(move(order[:count])[1], self._workers)
            return memory.account(step).peak <= self.limit

        drops = [i for i in range(1, len(order)) if order[i - 1].nbytes >= 4 * order[i].nbytes]
        counts = {*drops[: _MOST_SIZE_CLASSES - 1], len(order)} - {0}
        found = []
        try:
            enough = min(filter(fits, counts), default=None) if self.limit < math.inf else None
            if enough is not None and not fits(0):
                counts.add(bisect_left(range(enough), True, 1, key=fits))
            for count in sorted(counts):
                share = "all" if count == len(order) else f"the largest {count} of {len(order)}"
                found.append(self._candidate(base, *move(order[:count]), (f"{share} {how}",)))
        except PlanError:  # such as an optimizer that can't run on a server
            return []
        return found

    def _served(self, base: space.Base, chosen: Sequence[ParamInfo]) -> tuple[Any, Target]:
        place = {**base.place, **{info.name: "ps" for info in chosen}}
        return place, self._choices.complete(base.pins, place)

    def _candidate(
        self, base: space.Base, place: Mapping[str, Any], target: Target, words: tuple[str, ...]
    ) -> Candidate:
        step = self._study.step(target, self._workers)
        what = ", ".join(base.words + words) or ("as pinned" if base.pins.place else "replicated")
        write = partial(self._choices.written, base.pins, place)
        time, peak = estimate(step, self._hardware), memory.account(step).peak
        return Candidate(f"{mesh_text(step.mesh)}: {what}", time, peak, write)


def _verdict(one: Candidate, winner: Candidate, limit: float) -> str:
    if one is winner:
        return "chosen"
    if one.peak > limit:
        return f"{format_bytes(one.peak - limit)} over the limit"
    parts = "compute", "optimizer", "communication"
    part = max(parts, key=lambda name: getattr(one.time, name) - getattr(winner.time, name))
    extra = getattr(one.time, part) - getattr(winner.time, part)
    slower = one.time.total / winner.time.total - 1
    if slower < 0.005:
        return "about as fast"
    return f"{slower:.0%} slower: {format_time(extra)} more {part}"
