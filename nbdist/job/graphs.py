"""Which forwards still wait for their backward. A trainer can't pause between the two."""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from torch import Tensor

from nbdist import runtime
from nbdist._torch import autograd


@dataclass(eq=False)
class _AutogradGraph:
    """Lives as long as the autograd graph of one forward."""

    job: str
    outlived: set[str] = field(default_factory=set)
    """The jobs that have taken a step since."""


class _LiveGraphs(WeakSet[_AutogradGraph]):
    """Of all of this trainer's jobs."""


def watch(job_uid: str, output: Any) -> None:
    for leaf in [output] if isinstance(output, Tensor) else autograd.leaves(output):
        if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
            metadata: Any = leaf.grad_fn.metadata
            runtime.state(_LiveGraphs).add(metadata.setdefault(job_uid, _AutogradGraph(job_uid)))
            return


def pending() -> bool:
    return bool(runtime.state(_LiveGraphs))


def forget(job_uid: str) -> None:
    """The job's backward has run, or will not."""
    live = runtime.state(_LiveGraphs)
    live -= [graph for graph in live if graph.job == job_uid]


def outlive(job_uid: str) -> bool:
    """The job has stepped. Returns whether another job's graph has been made since it last did."""
    forget(job_uid)
    waiting = [graph for graph in runtime.state(_LiveGraphs) if job_uid not in graph.outlived]
    for graph in waiting:
        graph.outlived.add(job_uid)
    return bool(waiting)
