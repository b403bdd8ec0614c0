"""The jobs of this trainer, and what the worker asks of them."""

import warnings
from dataclasses import replace

import torch

from nbdist import comm, runtime
from nbdist.job.job import Job
from nbdist.plan import JobInfo, Plan, PlanError
from nbdist.sharding import coordinator, parameter


class _Jobs(dict[str, Job]):
    """By name."""


def add(job: Job) -> None:
    runtime.state(_Jobs)[job.name] = job


def open_jobs() -> list[Job]:
    jobs = runtime.state(_Jobs)
    for name in [name for name, job in jobs.items() if job.closed]:
        del jobs[name]
    return list(jobs.values())


def names() -> list[str]:
    """The names of the jobs that are running."""
    return [job.name for job in list(runtime.state(_Jobs).values()) if job.info and not job.closed]


def find(name: str) -> Job:
    """The running job of that name."""
    job = runtime.state(_Jobs).get(name)
    if job is None or job.closed or job.info is None:
        others = f"The jobs are {', '.join(map(repr, names()))}." if names() else None
        remedy = others or "Call nbdist.distribute(model, optimizer) on the trainers first."
        raise PlanError(f"There is no job named {name!r}. {remedy}")
    return job


def describe(name: str) -> JobInfo:
    job = find(name)
    assert job.info is not None
    return replace(job.info, step=job.step)


def logs(name: str) -> dict[str, tuple[list[int], list[float]]]:
    return find(name).curves.curves()


def apply_plan(name: str, plan: Plan | None) -> None:
    find(name).apply(plan)


def settle() -> None:
    """*Together.* End a cell, serving any trainer that still reads sharded tensors."""
    jobs = open_jobs()
    for job in jobs:
        job.lazy_entries.gather_held()
        job.unsharded.write_back()
    if any(job.state.intercepted and job.state.lockstep for job in jobs):
        coordinator.together("the end of the cell")
    for job in jobs:
        job.state.run_after_step()
        job.refresh()
        job.gradients.settle()
        job.curves.flush()


def close_all() -> None:
    """End every job without gathering its model."""
    for job in open_jobs():
        job.end("all jobs were closed")
    runtime.state(_Jobs).clear()


def _recover(replaced: frozenset[str]) -> None:
    """Runs on every trainer, with or without jobs: a failure may have left a job on only some."""
    if comm.world().rank is None:
        return
    coordinator.scheduler().reset()
    jobs = open_jobs()
    for job in jobs:
        if job.agreement.spoiled:
            warnings.warn(
                f"A collective was aborted before the GPU of {comm.world().name} had finished "
                f"step {job.step} of job {job.name!r}, so its weights and optimizer state may be "
                "corrupt. Load a checkpoint.",
                stacklevel=1,
            )
    if lost := sorted(name for name in replaced if name.startswith("trainer")):
        for job in jobs:
            _lose(job, f"{', '.join(lost)} died")
        return
    everywhere = coordinator.everyone().share_object([job.state.uid for job in jobs], "recovering")
    for job in sorted(jobs, key=lambda job: job.state.uid):
        if all(job.state.uid in uids for uids in everywhere):
            with torch.no_grad():
                _recover_job(job, replaced)
        else:
            _lose(job, "it failed on another trainer")


def _recover_job(job: Job, replaced: frozenset[str]) -> None:
    if job.agreement.torn and job.stepper:
        for slot in job.state.intercepted:
            if slot.info.kind != "table":
                parameter.intercept_again(slot)
        job.stepper.mark_held_state()
    leader, torn, spoiled = job.agreement.recover()
    if job.closed:
        return
    if job.info is None:
        _lose(job, "nbdist.distribute() did not finish")
        return
    job.backward.reset()
    job.forward.reset()
    job.compilation.reset()
    if job.stepper:
        job.stepper.recover()
    for store in job.state.stores:
        store.abandon()
        try:
            store.recover(replaced)
        except RuntimeError as error:
            if not replaced or isinstance(error, comm.Aborted):
                raise
            _lose(job, str(error).rstrip("."))
            return
    job.unsharded.release_all()
    job.mesh_store.agree_on_writes(strict=False)
    if torn or spoiled:
        job.mesh_store.copy_replicas(leader)
        job.mesh_store.shards.copy_shards({*torn, *spoiled})
        job.state.set_step(coordinator.everyone().share_object(job.step, "recovering")[leader])
        if job.mesh_store.shards and job.mesh_store.rank in torn:
            warnings.warn(
                f"The optimizer raised on {comm.world().name} alone, so its shards of job "
                f"{job.name!r} may have missed part of step {job.step}.",
                stacklevel=1,
            )
    job.kept.refresh(everyone=True)


def _lose(job: Job, cause: str) -> None:
    job.end(f"{cause}. Build the model again, and use job.load() if you have a checkpoint")
    if not job.state.intercepted and job.info is None:
        job.detach()


comm.on_recovery(_recover)
