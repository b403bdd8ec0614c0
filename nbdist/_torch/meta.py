"""The writes to a ``meta`` parameter that its version counter does not show."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nbdist._torch.comm import Undo, patch

unobserved = torch._C.DisableTorchFunction
"""Inside, no mode sees a call."""

_SKIPPING = "_no_grad_trunc_normal_", "orthogonal_", "dirac_", "sparse_"
_DATA: Any = Tensor.data


def patch_skipping_initialisers(called: Callable[[Tensor], None]) -> list[Undo]:
    """Tell ``called`` of the functions of `torch.nn.init` that return at once on meta."""

    def initialise(original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        called(tensor)
        return original(tensor, *args, **kwargs)

    return [patch(nn.init, name, initialise) for name in _SKIPPING]


def watch_data(
    got: Callable[[Tensor, Tensor], None], setting: Callable[[Tensor, Tensor], None]
) -> None:
    """Until `unwatch_data`, call these with a parameter and its ``.data``, or its next."""

    def get(param: Tensor) -> Tensor:
        got(param, data := _DATA.__get__(param))
        return data

    def set(param: Tensor, data: Tensor) -> None:
        setting(param, data)
        _DATA.__set__(param, data)

    if "data" not in vars(nn.Parameter):
        nn.Parameter.data = property(get, set)  # type: ignore[assignment, misc]


def unwatch_data() -> None:
    if "data" in vars(nn.Parameter):
        del nn.Parameter.data


def version_of(tensor: Tensor) -> Tensor:
    """An empty tensor that shares the version counter of this meta one, and not its storage."""
    witness = tensor.detach()
    witness.data = witness.new_empty(0)
    return witness


CONVERSION = nn.Module._apply.__code__
"""It assigns to ``.data`` for ``model.to(dtype)``."""
