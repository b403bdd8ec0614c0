"""Private parts of `torch.nn.utils.parametrize`."""

from collections.abc import Iterable

from torch import nn
from torch.nn.utils import parametrize


def adopt_parametrizations(module: nn.Module, names: Iterable[str]) -> None:
    """Give a module that has no state yet the class that computes these tensors."""
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)
