"""Fails if PyTorch changes how it makes the class of a parametrized module."""

from torch import nn
from torch.nn.utils.parametrizations import orthogonal

from nbdist._torch.parametrize import adopt_parametrizations


def test_a_blank_module_takes_the_state_of_a_parametrized_one():
    layer, blank = orthogonal(nn.Linear(2, 2)), object.__new__(nn.Linear)
    adopt_parametrizations(blank, ["weight"])
    vars(blank).update(vars(layer))
    assert blank.weight.equal(layer.weight)
    assert type(blank).__module__ == "torch.nn.utils.parametrize"
    assert "__getstate__" in vars(type(blank))
