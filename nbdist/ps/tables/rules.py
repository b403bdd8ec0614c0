"""The user's optimizer as a rule for rows: plain data that travels to where the rows live."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, optim

from nbdist.ps.tables import kernels
from nbdist.ps.tables.hashing import Ints
from nbdist.ps.tables.storage import Matrix, as_array, as_dtype

_FAMILIES = (
    (optim.SGD, "sgd"),
    (optim.Adagrad, "adagrad"),
    (optim.Adam, "adam"),
    (optim.AdamW, "adam"),
    (optim.SparseAdam, "adam"),
)


def family(optimizer: optim.Optimizer) -> str:
    """Which formula the optimizer follows. Raises `TypeError` if rows have none for it."""
    step = inspect.unwrap(type(optimizer).step)
    for base, name in _FAMILIES:
        if isinstance(optimizer, base) and step is inspect.unwrap(base.step):
            return name
    own = " (it has a step() of its own)" if isinstance(optimizer, tuple(dict(_FAMILIES))) else ""
    raise TypeError(
        f"{type(optimizer).__name__}{own} can't train a DynamicEmbedding. Use SGD, Adagrad, Adam, "
        "AdamW or SparseAdam, or freeze the table with requires_grad_(False)."
    )


@dataclass(frozen=True)
class RowOptimizer:
    """One step's hyperparameters. Only the rows with a gradient change, slots included."""

    family: str
    lr: float
    maximize: bool = False
    weight_decay: float = 0.0
    decoupled: bool = False
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False
    lr_decay: float = 0.0
    accumulator: float = 0.0
    eps: float = 0.0
    betas: tuple[float, ...] = ()
    amsgrad: bool = False

    @classmethod
    def of(cls, optimizer: optim.Optimizer, group: Mapping[str, Any]) -> "RowOptimizer":
        numbers = ("weight_decay", "momentum", "dampening", "lr_decay", "eps")
        options: dict[str, Any] = {name: float(group.get(name, 0)) for name in numbers}
        options |= {name: bool(group.get(name)) for name in ("maximize", "nesterov", "amsgrad")}
        return cls(
            family(optimizer),
            float(group["lr"]),
            decoupled=bool(group.get("decoupled_weight_decay")),
            # As in torch.optim.Adagrad, a group can't override this one.
            accumulator=float(optimizer.defaults.get("initial_accumulator_value", 0)),
            betas=tuple(float(beta) for beta in group.get("betas", ())),
            **options,
        )

    @cached_property
    def slots(self) -> dict[str, float]:
        """The slots that each row needs, and the values they start with."""
        if self.family == "adagrad":
            return {"sum": self.accumulator}
        if self.family == "adam":
            return dict.fromkeys(("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + self.amsgrad], 0)
        return {"momentum_buffer": 0} if self.momentum else {}

    def apply(
        self,
        rows: Matrix,
        slots: Mapping[str, Matrix],
        places: Ints,
        grad: Tensor,
        scale: float,
        step: int,
    ) -> None:
        """Take step ``step`` (from 1) with ``scale * grad``, on the distinct rows at ``places``."""
        scale = -scale if self.maximize else scale
        if rows.array is None or self.momentum or self.amsgrad:
            self._apply_in_steps(rows, slots, places, grad * scale, step)
        else:
            self._apply_fused(rows, slots, places, as_dtype(grad, rows.data.dtype), scale, step)

    def _apply_fused(
        self,
        rows: Matrix,
        slots: Mapping[str, Matrix],
        places: Ints,
        grad: Tensor,
        scale: float,
        step: int,
    ) -> None:
        decay = self.weight_decay
        decays = (0.0, 1 - self.lr * decay) if self.decoupled else (decay, 1.0)
        common = rows.array, places, as_array(grad), scale, *decays, self._lr_at(step)
        if self.family == "sgd":
            kernels.sgd(*common)
        elif self.family == "adagrad":
            kernels.adagrad(*common, slots["sum"].array, self.eps)
        else:
            state = slots["exp_avg"].array, slots["exp_avg_sq"].array
            kernels.adam(*common, *state, self.eps, 1 - self.betas[0], 1 - self.betas[1])

    def _lr_at(self, step: int) -> float:
        if self.family != "adam":
            return self.lr / (1 + (step - 1) * self.lr_decay)
        # SparseAdam's formula: epsilon is added before the bias correction, where Adam's is after.
        return self.lr * math.sqrt(1 - self.betas[1] ** step) / (1 - self.betas[0] ** step)

    def _apply_in_steps(
        self, rows: Matrix, slots: Mapping[str, Matrix], places: Ints, grad: Tensor, step: int
    ) -> None:
        values = rows.get(places)
        if self.decoupled:
            values.mul_(1 - self.lr * self.weight_decay)
        elif self.weight_decay:
            grad.add_(values, alpha=self.weight_decay)
        state = {name: slots[name].get(places) for name in self.slots}
        getattr(self, f"_{self.family}")(values, grad, step, **state)
        for name, value in state.items():
            slots[name].put(places, value)
        rows.put(places, values)

    def _sgd(
        self, values: Tensor, grad: Tensor, step: int, momentum_buffer: Tensor | None = None
    ) -> None:
        if momentum_buffer is not None:
            weight = 1 if step == 1 else 1 - self.dampening
            momentum_buffer.mul_(self.momentum).add_(grad, alpha=weight)
            if self.nesterov:
                grad.add_(momentum_buffer, alpha=self.momentum)
            else:
                grad = momentum_buffer
        values.add_(grad, alpha=-self.lr)

    def _adagrad(self, values: Tensor, grad: Tensor, step: int, sum: Tensor) -> None:
        sum.addcmul_(grad, grad)
        values.addcdiv_(grad, sum.sqrt().add_(self.eps), value=-self._lr_at(step))

    def _adam(
        self,
        values: Tensor,
        grad: Tensor,
        step: int,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
        max_exp_avg_sq: Tensor | None = None,
    ) -> None:
        beta1, beta2 = self.betas
        exp_avg.lerp_(grad, 1 - beta1)
        exp_avg_sq.lerp_(grad.square_(), 1 - beta2)
        if max_exp_avg_sq is not None:
            exp_avg_sq = torch.maximum(max_exp_avg_sq, exp_avg_sq, out=max_exp_avg_sq)
        denominator = torch.sqrt(exp_avg_sq, out=grad).add_(self.eps)
        values.addcdiv_(exp_avg, denominator, value=-self._lr_at(step))
