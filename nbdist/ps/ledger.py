"""A trainer's account of a gradient that servers hold, for dense blocks and tables alike."""

import math
from typing import Generic, TypeVar

from torch import Tensor

from nbdist import runtime
from nbdist.ps import unit
from nbdist.ps.pinned import Download

Term = TypeVar("Term")


class _Factors(Download):
    """The factors that are on their way from a GPU. One wait serves all of them."""


class Factor:
    """A number or a scalar tensor, as it is now. The host waits for a GPU only in ``float()``."""

    def __init__(self, value: Tensor | float) -> None:
        self.clears = not isinstance(value, Tensor) and not value
        """Whether it is the number 0, which clears infinities too."""
        self._value = value
        self._on_host: Tensor | float
        if isinstance(value, Tensor) and value.is_cuda:
            self._on_host = runtime.state(_Factors).copy(value, overlap=False)
        else:
            self._on_host = float(value)

    def __float__(self) -> float:
        if isinstance(self._on_host, Tensor):
            runtime.state(_Factors).wait()
            self._on_host = float(self._on_host)
        return self._on_host

    def apply(self, grad: Tensor) -> None:
        """Scale a gradient that is on this trainer, in place and at once."""
        if isinstance(self._value, Tensor) and self._value.is_cuda and grad.is_cuda:
            grad.mul_(self._value.to(grad.device))
        else:
            unit.scale(grad, float(self))


class GradientLedger(Generic[Term]):
    """The gradient is a weighted sum of ``terms``, each of which stands for something pushed.

    Scaling and clearing send nothing. They change the weights, which later requests carry.
    """

    def __init__(self) -> None:
        self.terms: list[Term] = []
        self._weights: list[float] = []
        self._factors: list[Factor] = []

    def reset(self, *terms: Term) -> None:
        self.terms, self._weights, self._factors = list(terms), [1.0] * len(terms), []

    def append(self, term: Term) -> None:
        self.terms, self._weights = [*self.terms, term], [*self.weights(), 1.0]

    def scale(self, factor: Factor) -> None:
        if factor.clears:
            self._weights, self._factors = [0.0] * len(self.terms), []
        elif self.terms:
            self._factors.append(factor)

    def weights(self) -> list[float]:
        if self._factors:
            factor = math.prod(map(float, self._factors))
            self._weights, self._factors = [weight * factor for weight in self._weights], []
        return self._weights
