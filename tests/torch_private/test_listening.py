"""Functions and checkpoints still pass through the places that nbdist patches."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from nbdist._torch.listening import NATIVE_APPLY, listening


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)


double = Double.apply


class Listener:
    def __init__(self, before=lambda: None):
        self.heard, self.before_function = [], before

    def function(self, cls, apply, args, kwargs):
        self.heard.append(cls)
        return apply(*args, **kwargs)

    def in_function(self, cls, method, args, kwargs):
        self.heard.append(("inside", cls))
        return method(*args, **kwargs)

    def checkpoint(self, start, function):
        self.heard.append(function)
        yield from start(function)


def test_a_listener_hears_of_functions_until_it_leaves():
    x, listener = torch.ones(1), Listener()
    with listening(listener):
        assert Double.apply(x) == 2
        assert listener.heard[0] is Double
        listener.heard.clear()
        assert double(x) == 2
    double(x), Double.apply(x)
    assert listener.heard == [("inside", Double) if NATIVE_APPLY else Double]


@pytest.mark.skipif(not NATIVE_APPLY, reason="every call is taken over before torch 2.14")
def test_a_listener_is_told_before_the_inputs_join_the_graph():
    x, told = torch.ones(1), []

    def once():
        x.requires_grad_(not told)
        told.append(True)

    with listening(Listener(once)):
        assert double(x).requires_grad


def test_a_listener_hears_of_checkpoints():
    x, listener = torch.ones(1, requires_grad=True), Listener()
    with listening(listener):
        checkpoint(torch.exp, x, use_reentrant=False).backward()
    assert listener.heard[0] is torch.exp
    assert x.grad == x.exp()
