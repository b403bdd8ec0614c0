"""What runs in place of ``model(...)``."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nbdist import spmd
from nbdist._torch import autograd, calls
from nbdist.job import graphs
from nbdist.job.model_axes import ModelAxes
from nbdist.runtime import boundary, step_timer
from nbdist.sharding import coordinator, parameter, precision, recompute, saved
from nbdist.sharding.mesh_store import MeshStore
from nbdist.sharding.state import JobState
from nbdist.sharding.unsharded import UnshardedCache


class Forward:
    """``prepare`` and ``finish`` surround each outermost forward. ``detach`` undoes all hooks."""

    def __init__(
        self,
        state: JobState,
        mesh_store: MeshStore,
        unsharded: UnshardedCache,
        model_axes: ModelAxes,
        example: Any,
        prepare: Callable[[], None],
        finish: Callable[[], None],
        detach: Callable[[], None],
    ) -> None:
        self.state, self._mesh_store, self._unsharded = state, mesh_store, unsharded
        self._model_axes, self._prepare, self.detach = model_axes, prepare, detach
        self._finish = finish
        self.remove = calls.wrap(state.model, self)
        self._since_step = 0
        self._unwrap: list[Callable[[], None]] = []
        self._recomputed: dict[torch.nn.Module, str] = {}
        self.example = example
        """The outline of a batch, for completing plans: the first that trains, else the first."""
        self._example_trains = example is not None

    @staticmethod
    def of(model: torch.nn.Module) -> "Forward | None":
        """That of the job, open or ended, that runs this model."""
        return next((one for one in calls.wrappers(model) if isinstance(one, Forward)), None)

    def __call__(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        state = self.state
        state.check_open()
        if state.depth:
            return inner(*args, **kwargs)
        recomputing = autograd.in_backward()  # as checkpointing does
        if not recomputing:
            self._start(args, kwargs)
        call = self._model_axes.start_forward() or inner
        if dtype := state.plan.param_dtype:
            args, kwargs = precision.cast_inputs(args, kwargs, getattr(torch, dtype))
        state.depth, state.called = state.depth + 1, True
        try:
            with saved.regathering(state, self._mesh_store, self._unsharded):
                output = call(*args, **kwargs)
        except RuntimeError as error:
            parameter.explain(error, state.model)
            raise
        finally:
            state.depth -= 1
        if dtype:
            precision.release_casts(self._unsharded)
        if torch.is_grad_enabled():
            graphs.watch(state.uid, output)
        if not recomputing:
            self._finish()
            coordinator.scheduler().ended(state.uid, "forward")
            if not torch.is_grad_enabled():
                self._leave_pass()
        return output

    def recompute(self, names: Sequence[str]) -> None:
        """From now on, backward recomputes these modules and no others."""
        modules = recompute.called_modules(self.state.model, names)
        if modules == self._recomputed:
            return  # wrapping them anew would drop what has been compiled
        self._recomputed = modules
        while self._unwrap:
            self._unwrap.pop()()
        self._unwrap = recompute.install(self.state.model, names)

    def stepped(self) -> None:
        """A step is a boundary, unless another job is between its forward and its backward."""
        if self.state.plan.param_dtype and not self.state.called:
            warnings.warn(
                f"Job {self.state.name!r} computed in the stored dtype: param_dtype applies inside "
                "model(...), and only submodules were called. Call them from the model's forward.",
                stacklevel=1,
            )
        self._since_step = 0
        if not graphs.outlive(self.state.uid):
            boundary.reached(self.state.lockstep, stepped=True)

    def reset(self) -> None:
        """After a recovery. The executor may have been stopped in the middle of an exchange."""
        self.state.depth = self._since_step = 0
        graphs.forget(self.state.uid)
        self._model_axes.stop()

    def _leave_pass(self) -> None:
        """A pass goes on while some forward waits for its backward."""
        if not graphs.pending():
            coordinator.scheduler().leave_pass()

    def _start(self, args: Any, kwargs: Any) -> None:
        state = self.state
        self._leave_pass()
        state.run_after_step()
        trains = torch.is_grad_enabled() and state.model.training
        if self.example is None or (trains and not self._example_trains):
            self.example, self._example_trains = spmd.abstract(args, kwargs), trains
        self._since_step += 1
        if self._since_step > 2 and not graphs.pending() and not self._unsharded.pinned:
            boundary.reached(state.lockstep, stepped=False)
        step_timer.timer().forward_begins()
        if state.plan.param_dtype:
            precision.release_casts(self._unsharded)
        self._prepare()
