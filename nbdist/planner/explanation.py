"""What a plan would do to a model."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

from nbdist import spmd
from nbdist.plan import Mesh, ParamInfo, Placement, Plan, PlanError, Workers
from nbdist.plan.errors import listing, suggest
from nbdist.plan.resolution import by_name
from nbdist.planner import report
from nbdist.planner.hardware import Hardware
from nbdist.planner.memory import KINDS, Memory, account, activations
from nbdist.planner.pages import Page
from nbdist.planner.stages import StageEstimate, estimates
from nbdist.planner.step import PlannedStep
from nbdist.planner.timing import StepTime, estimate
from nbdist.planner.traffic import predict
from nbdist.traffic import Traffic


class _Studied(Protocol):
    """What an explanation needs of its `Study`."""

    has_optimizer: bool

    @property
    def tracer(self) -> spmd.Tracer | None: ...

    def backend(self, hardware: Hardware, workers: Workers) -> str: ...


class Explanation:
    """What `nbdist.explain` returns. It shows as a table, and works each part out on first use."""

    def __init__(self, step: PlannedStep, hardware: Hardware, study: _Studied) -> None:
        self.step, self.hardware, self._study = step, hardware, study

    @property
    def plan(self) -> Plan:
        return self.step.plan

    @property
    def mesh(self) -> Mesh:
        return self.step.mesh

    @property
    def workers(self) -> Workers:
        return self.step.workers

    @property
    def params(self) -> tuple[ParamInfo, ...]:
        return self.step.params

    @property
    def placements(self) -> dict[str, Any]:
        """Where each parameter is, pinned or inferred, in the form that a plan uses."""
        return {name: placement.spec for name, placement in self.layouts.items()}

    @property
    def layouts(self) -> dict[str, Placement]:
        """`placements` in full, with the blocks on each server and the cuts of fused weights."""
        return dict(self.step.target.placements)

    def why(self, name: str) -> str:
        """How the parameter ``name`` came by its placement."""
        if name not in self._names:
            hint = suggest(str(name), self._names, "parameters")
            raise PlanError(f"{name!r} is not a parameter of the model. {hint}")
        return self.step.target.why(self._names[name].name)

    @property
    def ops(self) -> list[spmd.OpLayout]:
        """Every op of forward, backward and update, with its stage and its tensors' layouts."""
        return list(self._completion.ops) if self._completion else []

    def op_table(self, name: str = "*") -> Page:
        """The `ops` whose names match a glob, as a table: each with its sub-mesh and tensors."""
        return report.ops(self, name)

    @property
    def fallbacks(self) -> list[spmd.Fallback]:
        """The calls that model axes can't split, which run on whole tensors."""
        return self.step.completion.fallbacks if self.step.completion else []

    @property
    def reshards(self) -> list[str]:
        """A sentence for each op where layouts conflict, so that an operand has to move."""
        return list(self.step.completion.reshards) if self.step.completion else []

    @cached_property
    def traffic(self) -> Traffic:
        """The transfers of one steady step."""
        held = self._memory
        devices = dict(zip(self.workers.trainer_devices, held.trainers, strict=True))
        working = dict(zip(devices, held.working.tolist(), strict=True))
        by_device = {
            str(device): dict(zip(KINDS, row.tolist(), strict=True))
            | {"peak": int(row.sum()) + working.get(device, 0)}
            for device, row in (devices | held.elsewhere).items()
        }
        return predict(self.step, by_device, self._study.backend(self.hardware, self.workers))

    @cached_property
    def memory(self) -> dict[str, dict[str, int]]:
        """Each worker's bytes of "parameter", "gradient" and "optimizer", once backward ends."""
        rows = dict(zip(self.workers.names, self._memory.trainers, strict=False))
        for device, row in self._memory.elsewhere.items():
            rows[device.worker] = row + rows.get(device.worker, 0)
        return {w: dict(zip(KINDS, row.tolist(), strict=True)) for w, row in rows.items()}

    @property
    def peak(self) -> int:
        """An estimate of the fullest device's bytes, with activations and gathered weights."""
        return self._memory.peak

    @property
    def activations(self) -> int:
        """An estimate of the most bytes that a trainer holds of activations."""
        return max(activations(self.step, stage) for stage in range(self.mesh.stages))

    @cached_property
    def stages(self) -> list[StageEstimate]:
        """Each stage of a pipeline: its sub-mesh, its parameters, and its time and memory."""
        return estimates(self.step, self.hardware, self._memory)

    @property
    def microbatches(self) -> int:
        """How many pass through one pipeline in a step, for batches like the example."""
        return self.step.microbatches

    @cached_property
    def time(self) -> StepTime:
        """An estimate of a step's time on `hardware`, and of its parts."""
        return estimate(self.step, self.hardware)

    @property
    def step_time(self) -> float:
        """`time` in all, in seconds."""
        return self.time.total

    @cached_property
    def notes(self) -> list[str]:
        """What the prediction had to assume."""
        step, notes = self.step, [self.step.trace.caveat]
        if step.target.resolved.taped and step.completion is None:
            notes.append("Without an example, no layout is inferred and activations are left out.")
        if step.completion is not None and (step.plan.microbatches or 0) > step.microbatches:
            notes.append(
                f"{step.microbatches} microbatches run, not {step.plan.microbatches}: a batch is "
                "cut only between rows, and only if no op mixes its rows, as batch norm does."
            )
        if step.mesh.staged and step.trace.spans and not all(step.spans):
            unseen = (
                one.begins for one, own in zip(self.stages, step.spans, strict=True) if not own
            )
            notes.append(
                f"The time and activations from {listing(unseen)} on count for the stage before."
            )
        if step.target.resolved.experts:
            notes.append(
                "Routing depends on the data, so the experts' tokens are an expectation: that of "
                "each token picking its experts evenly at random."
                if step.trace.routed
                else "Without a run on an example, the tokens sent to experts are left out."
            )
        if step.mixed:
            notes.append(
                f"Both split ops and eager code read {listing(step.mixed)}, so the job may send "
                "more parameter and gradient bytes than this."
            )
        if not self._study.has_optimizer:
            notes.append("No optimizer was given, so its state and its time are left out.")
        if self.traffic.estimated:
            notes.append(
                "Bytes marked ~ depend on the data, and take every batch to be the example."
            )
        if any(info.kind == "table" for info in step.params):
            notes.append("Dynamic tables grow with their keys, so their memory is left out.")
        if step.plan.ps_mode == "geo" and step.served:
            notes.append(f"Server traffic is the mean of {step.plan.geo_steps} steps.")
        return [note for note in notes if note]

    def __repr__(self) -> str:
        return report.explanation(self).text()

    def _repr_html_(self) -> str:
        return report.explanation(self).html()

    @cached_property
    def _names(self) -> dict[str, ParamInfo]:
        return by_name(self.params)

    @cached_property
    def _memory(self) -> Memory:
        return account(self.step)

    @cached_property
    def _completion(self) -> spmd.Completion | None:
        """Data axes need no completion, so theirs is only made for `ops`."""
        if self.step.completion is not None or (tracer := self._study.tracer) is None:
            return self.step.completion
        resolved = self.step.target.resolved
        if resolved.experts:  # for all other layers, their axes split the batch
            resolved = replace(resolved, mesh=replace(self.mesh, data=tuple(self.mesh.sizes)))
        return spmd.complete(tracer.model, resolved, tracer.example, tracer)
