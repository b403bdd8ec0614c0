"""The jobs of this trainer, and what the worker asks of them."""

import warnings
from dataclasses import replace
from typing import Any

import torch

from nbdist import comm, runtime
from nbdist.job.job import Job
from nbdist.job.resume import collecting, salvage
from nbdist.job.resume.records import record_of
from nbdist.job.resume.remnants import Remnants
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
        if kept := salvage.find(name):
            raise PlanError(f"Job {name!r} has ended. {kept.advice()}")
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
        job.model_axes.unread.fetch_held()
        job.unsharded.write_back()
    if any(job.state.intercepted and job.state.lockstep for job in jobs):
        coordinator.together("the end of the cell")
    for job in jobs:
        job.model_axes.unread.clear()
        job.state.run_after_step()
        job.refresh()
        job.gradients.settle()
        job.curves.flush()
        job.readiness.settle()


def close_all() -> None:
    """End every job without gathering its model, and free what is kept of ended ones."""
    for job in open_jobs():
        job.end("all jobs were closed")
    runtime.state(_Jobs).clear()
    for name in {*runtime.state(salvage.Salvages), *runtime.state(Remnants)}:
        salvage.drop(name)


def keeper_of(name: str) -> str | None:
    """The trainer that saves what is kept of a job, if a death has ended it. Thread-safe."""
    kept = salvage.find(name)
    return None if kept is None else (*kept.keepers, comm.world().name)[0]


def save_kept(name: str, folder: str, extra: dict[str, Any]) -> None:
    from nbdist.job.resume import saving

    kept = salvage.find(name)
    assert kept is not None
    saving.save(kept, folder, extra)


def _recover(replaced: frozenset[str]) -> None:
    """Runs on every trainer, with or without jobs: a failure may have left a job on only some."""
    if (here := comm.world()).rank is None:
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
    gone, living = replaced | here.dead, comm.group(here.living_trainers, "coordinator")
    survivors = [name for name in here.trainers if name not in gone]
    own = [job.state.uid for job in jobs], bool(runtime.state(Remnants))
    reports = dict(zip(living.members, living.share_object(own, "recovering"), strict=True))
    broken: list[tuple[Job, str]] = []
    for job in sorted(jobs, key=lambda job: job.state.uid):
        cause = "it failed on another trainer"
        if here.name in survivors and all(job.state.uid in reports[n][0] for n in survivors):
            with torch.no_grad():
                cause = _recover_job(job, comm.group(survivors, "coordinator"), gone)
        broken += [(job, cause)] if cause else []
    if gone or any(has_remnants for _, has_remnants in reports.values()):
        running = {job.name for job in open_jobs()} - {job.name for job, _ in broken}
        salvage.take_stock(living, gone, running)
    for job, cause in broken:
        if kept := salvage.find(job.name, job.state.uid):
            collecting.end(job, kept, cause)
        else:
            _lose(job, cause)


def _recover_job(job: Job, survivors: comm.Group, gone: frozenset[str]) -> str:
    """Returns why the job has to end, if it has to. What survives of it is then set aside."""
    if job.agreement.torn and job.stepper:
        for slot in job.state.intercepted:
            if slot.info.kind != "table":
                parameter.intercept_again(slot)
        job.stepper.mark_held_state()
    complete = survivors.size == len(comm.world().trainers)
    votes = (
        job.agreement.recover(survivors) if complete else collecting.catch_up(job, survivors, gone)
    )
    if job.closed:
        return ""
    if job.info is None:
        return "nbdist.distribute() did not finish"
    if not complete or (gone and gone & record_of(job.state).hosts):
        if complete and job.stepper:
            taken = job.stepper.taken()
            job.stepper.recover()
            job.stepper.skip(taken)
        collecting.collect(job, survivors, gone, votes)
        return f"{', '.join(sorted(gone))} died"
    leader, torn, spoiled = votes
    job.backward.reset()
    job.forward.reset()
    job.compilation.reset()
    if job.stepper:
        job.stepper.recover()
    for store in job.state.stores:
        store.abandon()
        store.recover()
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
    return ""


def _lose(job: Job, cause: str) -> None:
    job.end(f"{cause}. Build the model again, and use job.load() if you have a checkpoint")
    if not job.state.intercepted and job.info is None:
        job.detach()


comm.on_recovery(_recover)
