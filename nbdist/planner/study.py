"""A model without its values, ready to be explained under any number of plans."""

import math
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nbdist import comm, spmd
from nbdist.job import registry
from nbdist.job.buffers import Buffers
from nbdist.job.checks import check_placements
from nbdist.job.survey import Survey, Target, checked_optimizers, survey, target
from nbdist.plan import ForwardPolicy, ParamInfo, Plan, PlanError, Workers
from nbdist.planner import optimizer_state
from nbdist.planner.explanation import Explanation
from nbdist.planner.hardware import Hardware
from nbdist.planner.skeleton import pickled, skeleton
from nbdist.planner.step import PlannedStep
from nbdist.planner.trace import StepTrace
from nbdist.planner.tracer import trace_step
from nbdist.rpc import serializer
from nbdist.runtime import environment
from nbdist.sharding.parameter import Intercepted
from nbdist.spmd.dry_run import Loss
from nbdist.spmd.example import outline
from nbdist.spmd.moe.stacks import ExpertStack

_tracing = threading.RLock()
"""A trace sets modes that are global to the process, and widgets may call from other threads."""


class _MissingModel(nn.Module):
    """Stands for a model that could not be pickled."""


class Study:
    """It traces the model once for each precision and recomputation. It can be pickled."""

    def __init__(
        self,
        found: Survey,
        optimizer: Any,
        inputs: spmd.Example | None,
        workers: Workers | None = None,
        loss: Loss | None = None,
    ) -> None:
        """With no ``optimizer``, those that ``found`` knows count."""
        if optimizer is not None:
            found = survey(found.model, checked_optimizers(found.model, optimizer))
        self.workers, self._inputs, self._loss = workers, inputs, loss
        self.states = optimizer_state.measure(found.reaches, found.params, found.infos)
        self._traces: dict[ForwardPolicy, StepTrace] = {}
        self.policy = ForwardPolicy()
        """That of the running job, if this is a study of one."""
        self.has_optimizer = bool(found.reaches)
        named = Buffers(found.model).named()
        self._buffers = {name: b.numel() * b.itemsize for name, b in named.items()}
        pairs = list(zip(found.infos, found.params, strict=True))
        unreadable = [p for _, p in pairs if isinstance(p, Intercepted) or p.is_meta]
        self._values: Mapping[str, Tensor] = {} if unreadable else {i.name: p for i, p in pairs}
        self._for_gpus = any(param.device.type != "cpu" for param in found.params)
        self._running = None  # on a worker: the cluster's trainers, and their backend
        if comm.started():
            here = comm.world()
            self._running = here.workers.trainers, here.backend(self._for_gpus)
        self._found = replace(found, model=skeleton(found.model), params=(), owners=(), reaches={})

    @classmethod
    def of(
        cls,
        model: nn.Module,
        example: Any,
        optimizer: Any = None,
        workers: Workers | None = None,
        loss: Loss | None = None,
    ) -> "Study":
        """The arguments are those of `nbdist.explain`."""
        _check_model(model)
        if isinstance(optimizer, type) and issubclass(optimizer, Optimizer):
            optimizer = _stand_in(optimizer, model)
        if not isinstance(optimizer, Optimizer | list | tuple | None):
            raise TypeError(
                "optimizer must be a torch.optim.Optimizer, its class, a list of optimizers or "
                f"None, not a {type(optimizer).__name__}."
            )
        found = survey(model, checked_optimizers(model, optimizer))
        return cls(found, None, _example_of(example), workers, loss)

    @property
    def params(self) -> tuple[ParamInfo, ...]:
        return self._found.infos

    @property
    def modules(self) -> tuple[str, ...]:
        return self._found.modules

    @property
    def stacks(self) -> Mapping[str, ExpertStack]:
        return self._found.stacks

    @property
    def model(self) -> nn.Module:
        """A copy of the model, with its parameters on the meta device."""
        if isinstance(self._found.model, _MissingModel):
            raise PlanError(
                "Model axes can't be completed here, since the model can't be copied to this "
                "process. Call nbdist.explain on a trainer."
            )
        return self._found.model

    @property
    def can_split(self) -> bool:
        """Whether there is all that completing a plan with model axes needs."""
        return self._inputs is not None and not isinstance(self._found.model, _MissingModel)

    @property
    def trace(self) -> StepTrace:
        """A step of the model as it is."""
        return self.trace_under(ForwardPolicy())

    def trace_under(self, policy: ForwardPolicy) -> StepTrace:
        policy = policy._replace(stages=())  # the trace's spans serve any cuts
        if policy not in self._traces:
            self._traces[policy] = self._trace(policy)
        return self._traces[policy]

    def _trace(self, policy: ForwardPolicy) -> StepTrace:
        if self._inputs is None:
            return StepTrace.assumed(self.params, "There is no example")
        if isinstance(self._found.model, _MissingModel):
            return StepTrace.assumed(self.params, "The model can't be copied to this process")
        with _tracing:
            given = self._inputs, self._loss, self._values, policy, self._found.compiled
            return trace_step(self.model, self.params, *given)

    @cached_property
    def tracer(self) -> spmd.Tracer | None:
        """None without an example."""
        return None if self._inputs is None else spmd.Tracer(self.model, self._inputs)

    def explain(
        self, plan: Plan | None, workers: Workers | None = None, hardware: Any = None
    ) -> Explanation:
        """What ``plan`` would do on ``workers``. It raises `PlanError` where a job would."""
        workers = self._known(workers)
        step = self.step(self.complete(plan, workers), workers)
        return Explanation(step, self.hardware(hardware, workers), self)

    def autoplan(
        self,
        workers: Workers | None = None,
        memory: int | str | None = None,
        pins: Plan | None = None,
        hardware: Any = None,
    ) -> Plan:
        """See `nbdist.autoplan`. The mesh of ``pins`` is kept only if pins or stages need it."""
        from nbdist.planner.searching import run

        if (
            pins is not None
            and not pins.stages
            and not any(isinstance(pin, tuple) and set(pin) - {None} for pin in pins.place.values())
        ):
            pins = pins.replace(mesh=None, data=None)
        return run(self, self._known(workers), memory, pins, hardware).plan

    def complete(self, plan: Plan | None, workers: Workers) -> Target:
        found = target(self._found, plan, workers, None)
        mesh = found.resolved.mesh
        if mesh.count(mesh.model) > 1 and self.tracer is not None:
            with _tracing:
                found = target(self._found, plan, workers, self.tracer.example, self.tracer)
        check_placements(self._found, found)
        return found

    def step(self, found: Target, workers: Workers) -> PlannedStep:
        trace = self.trace_under(found.resolved.policy)
        trace = (found.completion is None and trace.compiled) or trace
        return PlannedStep(self.params, self.states, self._buffers, trace, found, workers)

    def hardware(self, given: Any, workers: Workers) -> Hardware:
        """By default, a model that is on the CPU and has values is meant for CPUs."""
        if given is not None:
            return Hardware.named(given)
        on_gpus = self._for_gpus or any(device != "cpu" for device in workers.trainers)
        return Hardware.named("a100" if on_gpus else "cpu")

    def backend(self, hardware: Hardware, workers: Workers) -> str:
        """What would carry the trainers' tensors, which decides the pairs that exchange them."""
        if self._running is not None and self._running[0] == workers.trainers:
            return self._running[1]
        if "cpu" not in workers.trainers:
            return "nccl"
        if environment.chosen("NBDIST_BACKEND"):
            return "gloo"
        if self._for_gpus or hardware.memory is not None:
            return "nccl"
        return "gloo" if len(workers.trainers) > (hardware.host_size or math.inf) else "channel"

    def _known(self, workers: Workers | None) -> Workers:
        workers = workers or self.workers
        if workers is None:
            raise TypeError("This study has no workers of its own. Pass Workers.of(trainers, ps).")
        return workers

    def __getstate__(self) -> dict[str, Any]:
        """A model that can't travel is traced here, which is all that data axes need."""
        state = {key: value for key, value in vars(self).items() if key != "tracer"}
        state |= {"_values": {}, "_found": replace(self._found, model=_MissingModel())}
        state |= {"_inputs": self._inputs and spmd.Example((), {}), "_loss": None}
        try:
            return state | {"_packed": pickled((self.model, self._inputs, self._loss))}
        except Exception:
            for policy in ForwardPolicy(), self.policy:
                self.trace_under(policy)
            return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        packed = state.pop("_packed", None)
        vars(self).update(state)
        try:
            model, self._inputs, self._loss = serializer.loads(packed, "guest")
        except Exception:  # such as a class that only the trainers can import
            return
        self._found = replace(self._found, model=model)


def study_job(name: str) -> Study | None:
    """On a worker: a study of the running job ``name``, from trainer0 alone."""
    here, job = comm.world(), registry.find(name)
    if here.rank != 0:
        return None
    study = Study(job.survey(), None, job.forward.example, here.workers)
    study.policy = job.mover.target.resolved.policy
    return study


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}.")
    for name, param in model.named_parameters():
        if nn.parameter.is_lazy(param):
            raise ValueError(f"{name} has no shape yet. Run one batch through the model first.")


def _stand_in(cls: type[Optimizer], model: nn.Module) -> Optimizer | None:
    """An optimizer of that class and its default options."""
    params = [param for param in model.parameters() if param.requires_grad]
    return cls(params) if params else None  # type: ignore[call-arg]


def _example_of(given: Any) -> spmd.Example | None:
    """With all its values, which decide a table's rows, and the autocast that is on now."""
    casts = [torch.get_autocast_dtype(d) for d in ("cuda", "cpu") if torch.is_autocast_enabled(d)]
    example = outline(given, keep=math.inf)
    return example and replace(example, autocast=casts[0] if casts else None)
