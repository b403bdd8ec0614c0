"""One tensor with an optimizer of its own."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nbdist._torch.comm import local_bytes
from nbdist._torch.ps import bare_step
from nbdist.ps.optimizer_copies import load_code
from nbdist.ps.optimizers import ATTRIBUTES, CODE, Recipe, for_device, guard, is_stock

Options = tuple[Mapping[str, Any], Mapping[str, Any]]
"""A group's hyperparameters, and the optimizer's `settings`."""


class Unit:
    """Updates ``value`` in place, as the user's optimizer would. It keeps its own step count."""

    def __init__(
        self, value: Tensor, recipe: Recipe | None, options: Options | None, name: str
    ) -> None:
        self.value, self._name = value, name
        self._param = nn.Parameter(value, value.is_floating_point() or value.is_complex())
        self._recipe, self.stock = recipe, recipe is not None and is_stock(recipe.cls)
        self._optimizer: torch.optim.Optimizer | None = None
        self._options: Options = {}, {}
        self._state: dict[str, Any] = {}
        if options is not None:
            self._configure(options)

    @property
    def state(self) -> dict[str, Any]:
        return self._optimizer.state.get(self._param, {}) if self._optimizer else self._state

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        """Takes a copy. An empty state leaves what the optimizer's constructor would make."""
        self._state = state_on(self.value.device, state, self._options[0])
        if self._optimizer is not None:
            self._optimizer = None
            self._configure(self._options)

    def step(self, grad: Tensor, options: Options) -> None:
        optimizer = self._configure(options)
        self._param.grad = grad
        try:
            with guard(optimizer, [(id(self._param), self._name)]):
                bare_step(optimizer)
        finally:
            self._param.grad = None
        if self._param.data_ptr() != self.value.data_ptr():  # it assigned to .data
            self.value.copy_(self._param.detach())
            self._param.data = self.value

    def kind(self) -> tuple[Any, ...] | None:
        """Units of one kind may `step_together`. A user's optimizer may count its calls: None."""
        if self._optimizer is None or not self.stock:
            return None
        # A fused SGD wants all of its tensors to have momentum, or none.
        return type(self._optimizer), self.value.device, bool(self.state)

    @staticmethod
    def step_together(units: Sequence["Unit"], grads: Sequence[Tensor], options: Options) -> None:
        """One call of the first unit's optimizer, which borrows the others' tensors and state."""
        optimizer, own = units[0]._configure(options), units[0]._param
        group = optimizer.param_groups[0]
        group["params"] = params = [one._param for one in units]
        try:
            for one, param, grad in zip(units, params, grads, strict=True):
                assert one._optimizer is not None
                param.grad = grad
                if param is not own:
                    optimizer.state[param] = one._optimizer.state[param]
            bare_step(optimizer)
        finally:
            group["params"] = [own]
            for param in params:
                param.grad = None
                if param is not own:
                    optimizer.state.pop(param, None)

    def _configure(self, options: Options) -> torch.optim.Optimizer:
        """Pass on only what the user changed: an optimizer may count its steps in its group."""
        if ATTRIBUTES in options[1]:
            vars(self._param).clear()
            vars(self._param).update(options[1][ATTRIBUTES].get(self._name, {}))
        if self._optimizer is None:
            assert self._recipe is not None
            self._optimizer = self._recipe.build([self._param], options[0])
            self._options = options[0], {}
            if self._state:
                self._optimizer.state[self._param], self._state = self._state, {}
        if options[1].get(CODE) != self._options[1].get(CODE):
            self._optimizer.__class__, functions = load_code(options[1][CODE])
            vars(self._optimizer).update(functions)
        group = self._optimizer.param_groups[0]
        for live, new, old in zip(
            (group, vars(self._optimizer)), options, self._options, strict=True
        ):
            for key, value in new.items():
                if key != ATTRIBUTES and (
                    isinstance(value, Tensor) or key not in old or old[key] != value
                ):
                    live[key] = value
        group.update(for_device(group, self.value.device))
        self._options = options
        return self._optimizer


def map_tensors(entry: Any, change: Callable[[Tensor], Any]) -> Any:
    """A copy of optimizer state, or of an entry of it, with ``change(t)`` for each tensor."""
    if isinstance(entry, Tensor):
        return change(entry)
    if type(entry) in (list, tuple):
        return type(entry)(map_tensors(item, change) for item in entry)
    if isinstance(entry, dict):
        return {key: map_tensors(item, change) for key, item in entry.items()}
    return copy.deepcopy(entry)


def state_on(
    device: torch.device, state: dict[str, Any], options: Mapping[str, Any]
) -> dict[str, Any]:
    """A copy of ``state`` for a parameter on ``device``. As in PyTorch, "step" stays on the CPU."""
    counter = device if options.get("fused") or options.get("capturable") else torch.device("cpu")

    def moved(entry: Any, to: torch.device) -> Any:
        return map_tensors(entry, lambda tensor: tensor.detach().to(to, copy=True))

    return {key: moved(one, counter if key == "step" else device) for key, one in state.items()}


def add(total: Tensor | None, grad: Tensor, weight: float = 1.0) -> Tensor:
    """``total + weight * grad``, in the memory of either. Each may be sparse."""
    if total is None:
        return scale(grad, weight)
    if total.is_sparse and not grad.is_sparse:
        return scale(grad, weight).add_(total)
    return total.add_(grad, alpha=weight)


def scale(grad: Tensor, factor: float) -> Tensor:
    """Multiply in place. A factor of 0 clears infinities too."""
    return grad if factor == 1 else grad.zero_() if factor == 0 else grad.mul_(factor)


def norm(grad: Tensor | None, order: float) -> Tensor | float:
    """On a GPU it stays a tensor, so that one wait can serve the norms of many."""
    if grad is not None and grad.is_sparse:
        grad = grad.coalesce().values()
    if grad is None or not grad.numel():
        return 0.0
    wide = torch.promote_types(grad.dtype, torch.float32)
    result = torch.linalg.vector_norm(grad, order, dtype=wide)
    return result.item() if result.is_cpu else result


def held_bytes(entry: Any) -> int:
    """The bytes of the tensors in a gradient or in optimizer state."""
    if isinstance(entry, Tensor):
        return local_bytes(entry)
    items = entry.values() if isinstance(entry, dict) else entry
    return sum(map(held_bytes, list(items))) if isinstance(entry, dict | list | tuple) else 0
