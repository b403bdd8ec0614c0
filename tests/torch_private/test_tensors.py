"""Each test fails if PyTorch changes a private API that intercepted parameters rely on."""

import pytest
import torch
from torch import nn

from nbdist._torch import tensors


class Dispatching(nn.Parameter):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise LookupError(tensors.op_name(func), tensors.may_change_or_alias(func))


def test_a_swap_turns_dispatch_on_and_off_and_hooks_can_follow():
    param, seen = nn.Parameter(torch.ones(2)), []
    param.register_hook(seen.append)
    other, before = tensors.as_leaf(Dispatching, torch.ones(2), True), tensors.identity(param)
    with pytest.raises(LookupError, match="'sum', False"):
        other.sum()
    with pytest.raises(LookupError, match="'t', True"):
        other.t()
    with tensors.undispatched():
        assert other.sum() == 2
    tensors.swap(param, other)
    assert tensors.is_dispatched(param) and not tensors.is_dispatched(other)
    assert tensors.identity(param) != before
    tensors.swap(param, nn.Parameter(torch.ones(2)))
    tensors.reattach_hooks(param)
    param.sum().backward()
    assert len(seen) == 1


def test_forbidden_and_unreadable_tensors_raise():
    forbidden, unreadable = torch.ones(2, 2), nn.Parameter(torch.ones(2, 2))
    tensors.forbid_pointers(forbidden)
    tensors.make_unreadable(unreadable)
    for use in forbidden.data_ptr, forbidden.zero_, unreadable.sum, lambda: unreadable * 2:
        with pytest.raises(RuntimeError) as caught:
            use()
        assert tensors.is_pointer_error(caught.value)


def test_holders_are_counted():
    param = nn.Parameter(torch.ones(2))
    assert not tensors.is_held_in_cpp(param) and tensors.storage_users(param)[1] == 1
    view = param[1:]
    assert tensors.storage_users(view) == (tensors.storage_users(param)[0], 2)
    assert tensors.is_held_in_cpp(param) and not tensors.has_held_accumulator(param)
    node = view.grad_fn.next_functions[0][0]
    assert node is not None and tensors.has_held_accumulator(param)


def test_a_bracket_stays_around_hooks_of_any_age():
    param, order = nn.Parameter(torch.ones(1)), []
    early = param.register_post_accumulate_grad_hook(lambda p: order.append("early"))
    bracket = tensors.HookBracket.of(param)
    bracket.enclose(lambda p: order.append("("), lambda p: order.append(")"))
    late = param.register_post_accumulate_grad_hook(lambda p: order.append("late"))
    param.sum().backward()
    early.remove()
    late.remove()
    param.sum().backward()
    assert order == ["(", "early", "late", ")", ")"]


def test_persistent_buffers_are_told_apart():
    module = nn.Module()
    module.register_buffer("saved", torch.ones(1))
    module.register_buffer("cache", torch.ones(1), persistent=False)
    assert tensors.persistent_buffers(module) == {"saved"}


def test_module_tables_and_functional_calls_are_seen():
    module, inside = nn.Linear(1, 1), []
    assert tensors.module_tables(vars(module)) == (dict(module.named_parameters()), {})
    module.register_forward_hook(lambda *_: inside.append(tensors.in_functional_call()))
    module(torch.ones(1))
    torch.func.functional_call(module, {}, torch.ones(1))
    assert inside == [False, True]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_recurrent_module_can_be_given_another_weight():
    module = torch.jit.script(nn.GRU(1, 1))
    old, new = module.weight_ih_l0, nn.Parameter(torch.zeros(3, 1))
    tensors.repoint_script_module(module, "weight_ih_l0", old, new)
    assert module.weight_ih_l0 is new and module._flat_weights[0] is new
