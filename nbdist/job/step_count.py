"""Where one step of a job ends, if it has several optimizers."""

import warnings

from torch.optim import Optimizer

from nbdist.sharding.state import JobState

_WARN_AFTER = 100


class StepCounter:
    """A step ends when every optimizer has stepped."""

    def __init__(self, state: JobState) -> None:
        self._state = state
        self._used: dict[Optimizer, int] = {}
        """The count of reductions at which each optimizer last stepped."""
        self._ended = self._updates = 0
        self._warned = False

    def would_end(self, optimizer: Optimizer) -> bool:
        """Whether the update that ``optimizer`` is about to make is the last of a step."""
        state = self._state
        waiting = [one for one in state.optimizers if one not in (*state.stepped, optimizer)]
        if waiting and self._updates >= _WARN_AFTER and state.stepped and not self._warned:
            self._warned = True
            warnings.warn(
                f"{type(waiting[0]).__name__} has not stepped in {_WARN_AFTER} steps of the other "
                f"optimizers of job {state.name!r}, so job.step and autosave stand still. Call its "
                "step() too: that leaves parameters without a gradient as they are.",
                stacklevel=1,
            )
        # GradScaler may skip one optimizer, whose next update then ends that step late. The others
        # follow on the same gradients. They end a step too, or every later one would end midway.
        follows = self._used.get(optimizer, self._ended) < self._ended == state.reductions
        return follows or not waiting

    def count(self, optimizer: Optimizer, ends_step: bool) -> None:
        state = self._state
        self._updates = self._updates + 1 if state.stepped else 1
        self._used[optimizer] = state.reductions
        state.updates += 1
        state.last_update[optimizer] = state.updates
        state.stepped.add(optimizer)
        if ends_step:
            self._ended = state.reductions
            state.set_step(state.step + 1)
