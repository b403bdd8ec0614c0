from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from nbdist._torch import ps as private


@pytest.mark.parametrize("retain", [False, True])
def test_keeps_graph(retain):
    seen, x = [], torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: seen.append(private.keeps_graph()))
    x.sum().backward(retain_graph=retain)
    assert seen == [retain]


def test_is_whole_backward():
    seen, x = [], torch.ones(1, requires_grad=True)
    y = (x + 1).sum()
    y.grad_fn.register_hook(lambda *_: seen.append(private.is_whole_backward()))
    y.backward()
    y.backward(inputs=[x])
    torch.autograd.grad(y, x)
    assert seen == [True, False, False]


def test_gradient_hooks_are_counted():
    param = nn.Parameter(torch.ones(1))
    assert private.count_gradient_hooks(param) == 0
    param.register_hook(print)
    param.register_post_accumulate_grad_hook(print)
    assert private.count_gradient_hooks(param) == 2


def test_a_modules_own_hooks_and_parameters():
    module = nn.Linear(1, 1)
    module.register_forward_pre_hook(print)
    module.register_forward_hook(print)
    module.register_full_backward_pre_hook(print)
    module.register_full_backward_hook(print)
    assert [len(table) for table in private.hook_tables(module)] == [1] * 4
    assert private.own_parameters(module)["weight"] is module.weight


def test_a_bare_step_updates_and_keeps_the_optimizers_own_hooks():
    param, calls = torch.nn.Parameter(torch.ones(1)), []
    param.grad, optimizer = torch.ones(1), torch.optim.SGD([param], 0.25)
    with register_optimizer_step_post_hook(lambda *_: calls.append("all")):
        private.bare_step(optimizer)
    optimizer.register_step_post_hook(lambda *_: calls.append("own"))
    private.bare_step(optimizer)
    assert param.item() == 0.5 and calls == ["own"]


def test_the_default_group_can_be_overridden(monkeypatch):
    world, found = torch.distributed.distributed_c10d._World, [None]
    monkeypatch.setattr(world, "default_pg", world.default_pg)
    before = torch.distributed.is_initialized()
    private.override_default_group(lambda: found[0])
    assert torch.distributed.is_initialized() == before
    found[0] = SimpleNamespace(rank=lambda: 3, size=lambda: 5)
    assert (torch.distributed.get_rank(), torch.distributed.get_world_size()) == (3, 5)
