"""Finding the job of a model that a framework was given."""

from collections.abc import Callable
from functools import partial
from typing import Any

from nbdist._torch import comm as private
from nbdist._torch import dynamo
from nbdist.job import Job, registry


def job_of(model: Any) -> Job | None:
    """The open job of ``model``, or of the module that `torch.compile` has wrapped in it."""
    model = dynamo.original(model)
    return next((job for job in registry.open_jobs() if job.model is model), None)


def override(
    cls: type, name: str, method: Callable[..., Any], model_of: Callable[..., Any]
) -> private.Undo:
    """Run ``method(job, stock, self, ...)`` where ``model_of(self, ...)`` is distributed.

    ``stock`` is the framework's own method, bound. Subclasses reach this through ``super()``.
    """

    def dispatch(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
        job, stock = job_of(model_of(self, *args, **kwargs)), partial(original, self)
        return stock(*args, **kwargs) if job is None else method(job, stock, self, *args, **kwargs)

    return private.patch(cls, name, dispatch)
