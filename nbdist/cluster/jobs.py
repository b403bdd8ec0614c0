"""What the notebook asks of the jobs that run on a cluster."""

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from nbdist.cluster.selectors import Selector
from nbdist.worker import requests

if TYPE_CHECKING:
    from nbdist.plan import JobInfo, Plan
    from nbdist.traffic import Traffic

Function = Callable[..., Any] | str
"""A function, or its name as ``"module:function"``."""

Curve = tuple[list[int], list[float]]


class JobRequests:
    """The part of `Cluster` that knows about plans and traffic."""

    if TYPE_CHECKING:

        def ask(self, function: Function, *args: Any, on: Selector = None) -> Any: ...
        def at_boundary(
            self, function: Function, *args: Any, on: Selector = None, timeout: float | None = 60
        ) -> Any: ...
        def _living_trainers(self) -> list[str]: ...
        @property
        def dead(self) -> dict[str, str]: ...

    def jobs(self) -> list[str]:
        """The names of the jobs that `nbdist.distribute` has made."""
        return list(self.ask(requests.job_names, on=0)["trainer0"])

    def job_info(self, job: str = "model") -> "JobInfo":
        """A job's parameters, plan, placements and step, as trainer0 sees them now."""
        return self.ask(requests.describe_job, job, on=0)["trainer0"]

    def plan(self, job: str = "model") -> "Plan":
        """The plan that is in force."""
        return self.job_info(job).plan

    def apply(self, plan: "Plan | None", job: str = "model", timeout: float | None = 60) -> None:
        """Put a plan in force at the next step boundary, or at once if the trainers are idle.

        A refused plan raises `PlanError`. If a trainer reaches no boundary within ``timeout``
        seconds, this raises `TimeoutError`. Either way, nothing has changed.
        """
        self.at_boundary(requests.apply_plan, job, plan, timeout=timeout)

    def save(
        self,
        folder: str | os.PathLike[str],
        job: str = "model",
        extra: Iterable[str] = (),
        timeout: float | None = 600,
    ) -> None:
        """Save a checkpoint at the next step boundary, also during background training.

        ``extra`` names variables of the trainers, such as a scheduler, to save with it. After a
        death, a survivor saves the job as of its last step, unless something is lost.
        """
        path, names = os.path.abspath(folder), [extra] if isinstance(extra, str) else list(extra)
        if (keeper := self._keeper_of(job, timeout)) is not None:
            self.at_boundary(requests.save_kept, job, path, names, on=keeper, timeout=timeout)
            return
        self.at_boundary(requests.begin_save, job, path, names, timeout=timeout)
        self.at_boundary(requests.finish_save, job, timeout=timeout)

    def _keeper_of(self, job: str, timeout: float | None) -> str | None:
        """The trainer that saves what is kept of a job, if a death has ended it."""
        if not (witness := self._living_trainers()[:1]):
            return None
        if self.dead:  # the survivors may have yet to learn of it
            answers = self.at_boundary(requests.keeper_of, job, on=witness, timeout=timeout)
        else:
            answers = self.ask(requests.keeper_of, job, on=witness)
        return answers[witness[0]]

    def logs(self, job: str = "model") -> dict[str, Curve]:
        """What ``job.log`` has recorded: per metric, the steps and the trainers' mean values."""
        samples: dict[str, dict[int, list[float]]] = {}
        for curves in self.ask(requests.job_logs, job).values():
            for metric, (steps, values) in curves.items():
                by_step = samples.setdefault(metric, {})
                for step, value in zip(steps, values, strict=True):
                    by_step.setdefault(step, []).append(value)
        return {
            metric: (sorted(by_step), [sum(v) / len(v) for _, v in sorted(by_step.items())])
            for metric, by_step in samples.items()
        }

    def traffic(self) -> "Traffic":
        """The bytes that the workers have moved since they started, or since `reset_traffic`."""
        from nbdist.traffic import Traffic

        return Traffic.from_reports(self.ask(requests.traffic, on="*").values())

    def reset_traffic(self) -> None:
        """Start counting afresh."""
        self.ask(requests.reset_traffic, on="*")
