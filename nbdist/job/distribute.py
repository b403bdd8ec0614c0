"""`distribute`: validate, complete, place, hook."""

import gc
import secrets
import zlib
from collections.abc import Sequence
from functools import partial
from os import PathLike
from typing import Any, Literal

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from nbdist import comm
from nbdist._torch import dynamo
from nbdist.checkpoint.pretrained.loading import PretrainedWeights
from nbdist.job import checks, completing, materialise, registry
from nbdist.job.forward import Forward
from nbdist.job.job import Job
from nbdist.job.resume import salvage
from nbdist.job.resume.takeover import Takeover
from nbdist.job.survey import Survey, Target, checked_optimizers, survey, target
from nbdist.plan import Plan, PlanError
from nbdist.sharding import coordinator
from nbdist.spmd.example import outline

_WORTH_COLLECTING = 4 << 20
"""Bytes of parameters."""


def distribute(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None,
    plan: Plan | None = None,
    name: str = "model",
    example: Any = None,
    *,
    weights: str | PathLike[str] | None = None,
    resume: bool | Literal["partial"] = False,
) -> Job:
    """Distribute ``model`` and ``optimizer`` in place, starting from trainer0's weights.

    Call it on every trainer, then train as with DDP. Without a plan everything is replicated.
    ``optimizer`` may be a list of optimizers that share no parameter.
    ``example`` is one trainer's batch, as a tuple of args or a dict of kwargs; without one, a plan
    with model axes is completed at the first forward. A job of the same ``name`` is closed.

    ``weights`` is a hub name, a folder or a safetensors file. If the model is on the meta device,
    each process reads only what it will hold.

    With ``resume``, the job takes over the weights, buffers, optimizer state and step of the one of
    this ``name``, if there is one: also after a worker has died. It raises `ResumeError` if some of
    that is lost or does not fit, unless it is ``"partial"``.
    """
    model = dynamo.original(model)
    _check_arguments(model, name)
    if resume not in (True, False, "partial"):
        raise ValueError(
            f'resume is True, False or "partial", not {resume!r}. job.load() reads a checkpoint.'
        )
    found, traced = survey(model, checked_optimizers(model, optimizer)), outline(example)
    first = target(found, plan, comm.world().workers, None)
    for old in registry.open_jobs():
        old.lazy_entries.gather_held()
        old.model_axes.unread.fetch_held()
    uid = _agree(name, found, first)
    if traced is not None:
        traced = completing.choose_example(traced)
        first = completing.complete(found, plan, traced)
    with dynamo.originals(model):
        pretrained = None if weights is None else PretrainedWeights.find(model, weights)
        first_values = materialise.prepare(model, pretrained.weights if pretrained else ())
    checks.check(found, first)
    takeover = None
    if resume:
        running = next((job for job in registry.open_jobs() if job.name == name), None)
        takeover = Takeover.prepare(name, running, found, partial=resume == "partial")
    ended = _make_room(name, found)
    if kept := salvage.find(name):
        ended = sum(info.nbytes for info in kept.record.params.values())
        if takeover is None:
            salvage.drop(name)

    job = Job(name, uid, found, first, traced)
    registry.add(job)
    if ended > _WORTH_COLLECTING:
        _collect_later(job)
    try:
        comm.meter.begin_run()
        job.state.set_step(0)
        on_meta = [slot for slot in job.state.slots if slot.param.is_meta]
        if first_values is not None:
            materialise.materialise(job.state, job.mover, first, first_values)
        if pretrained is not None:
            pretrained.load(job.state, on_meta, partial(job.mover.move, first))
            job.loading_info = pretrained.info
        job.backward.install()
        job.buffers.broadcast("move")
        job.buffers.apply()
        if takeover is not None:
            takeover.restore(job, first)
        job.place(found, first)
    except BaseException:
        if not job.agreement.undecided and job.info is None:
            job.end("nbdist.distribute() failed")
            job.detach()
        raise
    if resume:
        job.readiness.expect_resume()
    if takeover is not None:
        salvage.drop(name)
        takeover.warn(job)
    return job


def _check_arguments(model: Any, name: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}.")
    if not isinstance(name, str) or not name:
        raise TypeError(f"name must be a non-empty string, not {name!r}.")
    if comm.world().rank is None:
        raise RuntimeError("nbdist.distribute() runs on the trainers, not on a server.")
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise TypeError("nbdist does DDP's work itself. Pass the model without its DDP wrapper.")
    for path, param in model.named_parameters():
        if nn.parameter.is_lazy(param):
            raise ValueError(f"{path} has no shape yet. Run one batch through the model first.")
        if not issubclass(type(param), nn.Parameter):
            raise TypeError(
                f"{path} is a {type(param).__name__}, which nbdist can't place. Pass a model "
                "that is not yet sharded or quantised."
            )


def _agree(name: str, found: Survey, first: Target) -> str:
    """Check that all trainers pass the same model and plan, and return an id for the job."""
    shapes = [(info.name, info.shape, info.dtype) for info in found.infos]
    texts = repr(shapes), first.resolved.plan.to_json()
    note = [*(zlib.crc32(text.encode()) for text in texts), secrets.token_hex(6)]
    models, plans, uids = zip(
        *coordinator.together(f"distribute() of job {name!r}", note), strict=True
    )
    if len(set(models)) > 1:
        every = coordinator.everyone().share_object(shapes, "comparing models")
        rank = next(rank for rank, digest in enumerate(models) if digest != models[0])
        odd = sorted(set(every[0]) ^ set(every[rank]))
        detail = f"parameter {odd[0][0]}" if odd else "order of parameters"
        raise ValueError(
            f"The models of trainer0 and trainer{rank} differ in the {detail}. Build the same "
            "model on every trainer."
        )
    if len(set(plans)) > 1:
        raise PlanError("The trainers were given different plans. Give each the same one.")
    return uids[0]


def _make_room(name: str, found: Survey) -> int:
    """Close the jobs that this one takes over from. Those whose model lives on keep its weights.

    Returns the size of the model that is given up, if one is.
    """
    model, own, ended = found.model, set(map(id, found.params)), 0
    for old in filter(None, map(Forward.of, model.modules())):
        if old.state.closed and any(id(slot.param) in own for slot in old.state.intercepted):
            old.state.check_open()
    sharing = [j for j in registry.open_jobs() if any(id(s.param) in own for s in j.state.slots)]
    for job in registry.open_jobs():
        if job.name != name and job.model is not model:
            if job in sharing:
                raise ValueError(
                    f"This model shares parameters with job {job.name!r}. Close that job, or put "
                    "both models in one nn.ModuleDict and distribute that."
                )
            if not found.reaches.keys().isdisjoint(job.optimizers):
                raise ValueError(
                    f"Job {job.name!r} uses this optimizer. Give each job its own, or put both "
                    "models in one nn.ModuleDict and distribute that."
                )
    for job in registry.open_jobs():
        if job in sharing or job.model is model:
            job.close()
        elif job.name == name:
            ended = sum(slot.param.nbytes for slot in job.state.slots)
            job.end(
                "nbdist.distribute() was called with another model under that name. Pass name= "
                "to keep several jobs"
            )
    for module in model.modules():
        if forward := Forward.of(module):
            forward.detach()
    return ended


def _collect_later(job: Job) -> None:
    """A job and its model refer to each other, so only a garbage collection frees the old pair.

    It has to wait until the cell has rebound its variables.
    """

    def collect() -> None:
        job.state.after_step.remove(collect)
        gc.collect()

    job.state.after_step.append(collect)
