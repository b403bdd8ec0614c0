"""Notice when an optimizer calls an op that combines a tensor's elements."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nbdist.sharding.parameter import name_of

_COMBINING = frozenset(
    """
    norm vector_norm matrix_norm normalize renorm dist cosine_similarity powsum
    sum nansum mean nanmean prod var std var_mean std_mean logsumexp softmax log_softmax trace
    max min amax amin aminmax argmax argmin median nanmedian mode quantile nanquantile
    topk kthvalue sort argsort msort unique histc cumsum cumprod any all count_nonzero nonzero
    matmul rmatmul mm bmm mv addmm addmv baddbmm dot vdot inner outer einsum tensordot multi_dot
    svd svdvals qr eig eigh inv inverse pinv cholesky solve matrix_power fft rfft fft2
    numpy tolist
    """.split()  # noqa: SIM905
)


class WholeTensorOps(TorchFunctionMode):
    """Collects their names in `found`."""

    def __init__(self) -> None:
        super().__init__()
        self.found: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            self.see(
                name_of(func).strip("_").removeprefix("foreach_").rpartition("linalg_")[2], args
            )
        return func(*args, **(kwargs or {}))

    def see(self, name: str, args: Any) -> None:
        if name not in _COMBINING:
            return
        given = (one for arg in args for one in (arg if isinstance(arg, list | tuple) else [arg]))
        tensors = [one for one in given if isinstance(one, Tensor)]
        pairwise = name in ("max", "min") and len(args) > 1 and isinstance(args[1], Tensor)
        if not pairwise and any(tensor.ndim for tensor in tensors):
            self.found.add(name)


class ElementwiseGuard(WholeTensorOps):
    """Around a step on parts of tensors: refuses the ops that the optimizer's probe did not meet.

    ``names`` are those of its parameters that are not replicated, by their ids.
    """

    def __init__(self, optimizer: Any, allowed: Collection[str], names: Mapping[int, str]) -> None:
        super().__init__()
        self._kind, self._allowed, self._names = type(optimizer).__name__, allowed, names
        self._latest = next(iter(names.values()))

    def see(self, name: str, args: Any) -> None:
        if args:
            self._latest = self._names.get(id(args[0]), self._latest)
        if name in _COMBINING and name not in self._allowed:
            super().see(name, args)
        if name in self.found:
            raise RuntimeError(
                f"{self._kind} was element-wise when nbdist.distribute() tried it, but now calls "
                f"{name}() where it has only part of the model, at {self._latest}. This step is "
                "partly taken. Call nbdist.distribute() again with the optimizer set as it is now, "
                "or replicate its parameters."
            )
