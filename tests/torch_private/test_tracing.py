"""The private PyTorch APIs behind recording still do what nbdist needs."""

import traceback

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from nbdist._torch import tracing


def test_a_storageless_tensor_refuses_reads_and_can_become_a_real_one():
    empty = tracing.without_storage(
        tracing.Storageless, (2,), (1,), torch.float32, torch.device("cpu")
    )
    with pytest.raises(RuntimeError, match="has not been computed"):
        empty + 1
    leaf = torch.ones(2, requires_grad=True)
    tracing.become(empty, leaf * 3)
    empty.sum().backward()
    assert type(empty) is torch.Tensor
    assert leaf.grad.tolist() == [3, 3]


def test_fake_tensors_follow_autocast_and_views():
    with tracing.probing(fake=True), torch.autocast("cpu", torch.bfloat16):
        x = torch.empty(1 << 20, 1 << 20)
        assert (x @ x).dtype == torch.bfloat16
        assert tracing.shares_memory(x, x.t())
        assert not tracing.shares_memory(x, x + 1)


def test_versions_bases_and_hooks():
    x = torch.zeros(2, requires_grad=True)
    y = x * 1
    assert tracing.base(y[0]) is y is tracing.base(y)
    assert tracing.version(y) < tracing.version(y.add_(1))
    hooks = tracing.future_hooks(y)
    assert not hooks
    y.register_hook(print)
    assert hooks
    assert not tracing.has_gradient_hooks(x)
    x.register_post_accumulate_grad_hook(print)
    assert tracing.has_gradient_hooks(x)


def test_calls_of_modules_are_wrapped_and_hooks_can_be_dropped():
    model = nn.Sequential(nn.Identity(), nn.BatchNorm1d(1))
    model[0].register_forward_hook(lambda module, args, out: out + 1)
    with tracing.wrapping({model[0]: lambda call, x: call(x) * 10}):
        assert (model[0](1), tracing.call_module(model[0], 1)) == (20, 2)
    assert tracing.has_forward_hooks(model) and model[0](1) == 2
    tracing.keep_hooks(model[0], lambda hook: False)
    assert not tracing.has_forward_hooks(model) and model[0](1) == 1


def test_a_transform_shows_in_the_stack():
    def look(x):
        seen.append(tracing.in_transform(frame for frame, _ in traceback.walk_stack(None)))
        return x

    seen = []
    torch.vmap(look)(look(torch.ones(1)))
    assert seen == [False, True]


def test_a_mode_can_be_left():
    class Zero(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return 0

    with Zero() as mode:
        with tracing.without_mode(mode):
            outside = torch.ones(())
        with tracing.unintercepted():
            disabled = torch.ones(())
        inside = torch.ones(())
    assert (inside, outside, disabled) == (0, 1, 1)
    assert not tracing.transforms_active()
