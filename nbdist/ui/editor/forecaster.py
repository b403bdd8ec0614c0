"""The editor's questions to the planner. They are answered in the planner's own process."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from nbdist.plan import Plan, PlanError, Workers
from nbdist.planner import Explanation, Study, balancing, move_bytes, presets
from nbdist.planner.space import Space
from nbdist.spmd.moe.stacks import find_stacks
from nbdist.ui.editor.forecast import PARTS, Comparison, Forecast, StageForecast, outline

Placed = tuple[Plan, Workers]

_TIME_PARTS = ("compute", "optimizer", "communication")


class Forecaster:
    """Takes and returns plain data. ``hardware`` is as for `nbdist.explain`."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._predict = lru_cache(maxsize=4)(self._predict_afresh)

    def compare(self, before: Placed, after: Placed, hardware: Any) -> Comparison:
        (old, was), (new, now) = self._predict(*before, hardware), self._predict(*after, hardware)
        moves = was and now and was is not now and before[1] == after[1]
        return Comparison(old, new, move_bytes(was, now) if moves and was and now else None)

    def trace_graphs(self) -> None:
        """Get ready for model axes. Should that fail, the first plan with one will say why."""
        with suppress(Exception):
            if self._study.tracer is not None:
                self._study.tracer.trace()

    def preset(self, name: str, workers: Workers) -> Plan:
        """The preset "zero3", "tensor_parallel", "two_d", "pipeline" or "expert_parallel"."""
        trainers = len(workers.trainers)
        if name == "pipeline":
            return self._pipeline(workers)
        if name == "expert_parallel":
            return self._in_globs(self._expert_parallel(trainers), workers)
        # Tensor parallelism wants the fast links inside one host, which seldom has over eight GPUs.
        widths = [tp for tp in (8, 4, 2, 3, 5, 7) if trainers % tp == 0 and trainers > tp]
        if name == "two_d" and not widths:
            raise PlanError(
                f"A 2-D mesh needs two axes of 2 or more, which {trainers} trainers lack."
            )
        tp = widths[0] if name == "two_d" else trainers if name == "tensor_parallel" else 1
        return self._in_globs(self._preset(name, trainers // tp, tp), workers)

    def preset_entries(self, plan: Plan, workers: Workers) -> set[str]:
        """The keys of ``plan.place`` that make up a whole preset, as one written in code does."""
        tp = (plan.mesh or {}).get("tp", 0)
        for name in ("two_d", "tensor_parallel") if tp else ("zero3", "expert_parallel"):
            with suppress(PlanError):
                preset = self._preset(name, len(workers.trainers) // (tp or 1), tp)
                for place in preset.place, self._in_globs(preset, workers).place:
                    if place and place.items() <= plan.place.items():
                        return set(place)
        return set()

    def balance(self, plan: Plan, workers: Workers, hardware: Any) -> Plan:
        """``plan`` with balanced cuts, and with microbatches if it has none."""
        study, hardware = self._study, self._study.hardware(hardware, workers)
        plan = balancing.balanced(study, plan, workers, hardware)
        return balancing.in_microbatches(study, plan, workers, hardware)

    def suggest(self, pins: Plan, workers: Workers, memory: int | None, hardware: Any) -> Plan:
        return self._study.autoplan(workers, memory, pins, hardware)

    def _preset(self, name: str, dp: int, tp: int) -> Plan:
        study = self._study
        if name == "expert_parallel":
            return self._expert_parallel(dp)
        if name == "zero3":
            return presets.zero3(study.model).replace(mesh={"dp": dp})
        return getattr(presets, name)(study.model, study.tracer, dp=dp, tp=tp)

    def _pipeline(self, workers: Workers) -> Plan:
        """The deepest one that the trainers and the model allow."""
        trainers = len(workers.trainers)
        refusal = PlanError("A pipeline needs 2 or more trainers.")
        for pp in reversed(balancing.depths(trainers) or [trainers] * (trainers > 1)):
            try:
                return presets.pipeline(self._study, pp=pp, dp=trainers // pp)
            except PlanError as error:
                refusal = error
        raise refusal

    def _expert_parallel(self, trainers: int) -> Plan:
        """Over as many trainers as each layer has experts for."""
        fewest = min((stack.size for stack in find_stacks(self._study.model).values()), default=1)
        ep = max(count for count in range(1, fewest + 1) if trainers % count == 0)
        return presets.expert_parallel(self._study.model, ep=ep, dp=trainers // ep)

    def _in_globs(self, plan: Plan, workers: Workers) -> Plan:
        empty = plan.replace(place=None)
        space = Space(self._study, workers, empty, self._study.hardware(None, workers))
        return space.written(empty, plan.place)

    def _predict_afresh(
        self, plan: Plan, workers: Workers, hardware: Any
    ) -> tuple[Forecast | PlanError, Explanation | None]:
        """Any failure other than a refusal only costs the prediction."""
        study = self._study
        try:
            found = study.explain(plan, workers, hardware)
            return _forecast(found), found
        except PlanError as error:
            return error, None
        except Exception as error:
            note = f"There is no prediction. {type(error).__name__}: {error}"
            return replace(outline(plan, study.params, study.modules, workers), notes=(note,)), None


def _forecast(found: Explanation) -> Forecast:
    traffic = dict.fromkeys(found.layouts, 0)
    activations = other = 0
    for (tensor, kind), size in found.traffic.by("tensor", "kind").items():
        if tensor in traffic:
            traffic[tensor] += size
        elif kind == "activation":
            activations += size
        else:
            other += size
    memory, stages = {}, found.stages
    of_stage = {name: stage.activations for stage in stages for name in stage.trainers}
    most = int(found.activations)
    for device, held in found.traffic.memory.items():
        kept = of_stage.get(device.partition("/")[0], most)
        stored = [int(held[kind]) for kind in PARTS[:3]]
        working = int(held["peak"]) - sum(stored)
        activation = min(working, kept)
        memory[device] = dict(zip(PARTS, [*stored, activation, working - activation], strict=True))
    time = found.time
    return Forecast(
        found.mesh,
        found.layouts,
        {name: found.why(name) for name in traffic},
        notes=(*map(str, found.fallbacks), *found.reshards, *found.notes),
        predicted=True,
        traffic=traffic,
        activations=activations,
        other_traffic=other,
        memory=memory,
        seconds={part: float(getattr(time, part)) for part in _TIME_PARTS},
        hardware=found.hardware.name,
        hardware_memory=found.hardware.memory,
        stages=tuple(StageForecast(stage.seconds, stage.peak) for stage in stages),
        microbatches=found.microbatches if stages else None,
        called=frozenset(span.module for span in found.step.trace.spans),
    )
