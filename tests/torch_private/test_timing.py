"""Backward still passes the place that is patched, and the profiler still takes named ranges."""

import torch
from torch.utils.checkpoint import checkpoint

from nbdist._torch import timing


def test_only_the_outermost_backward_is_surrounded():
    heard, x = [], torch.ones(2, requires_grad=True)
    x.register_hook(lambda grad: heard.append("gradient"))
    undo = timing.around_backward(lambda: heard.append("begins"), lambda: heard.append("ends"))
    try:
        checkpoint(torch.sin, x, use_reentrant=True).sum().backward()
        torch.autograd.grad(x.sum(), x)
    finally:
        undo()
    assert heard == ["begins", "gradient", "ends"] * 2


def test_a_range_shows_in_the_profiler():
    assert not timing.profiling()
    with torch.profiler.profile() as seen, timing.profiler_range("ours"):
        assert timing.profiling()
    assert "ours" in {event.name for event in seen.events()}
