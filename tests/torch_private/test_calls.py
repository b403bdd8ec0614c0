import copy
import pickle

import torch
from torch import nn

from nbdist._torch import calls


def test_wrappers_stack_around_the_hooks_and_come_off_in_any_order():
    module = nn.Identity()
    before = set(vars(module))
    module.register_forward_hook(lambda module, args, output: output + "h")
    undo = [
        calls.wrap(module, lambda call, x: call(x) + "a"),
        calls.wrap(module, lambda call, x: call(x) + "b"),
        calls.wrap(module, lambda call, x: call(x) + "c", innermost=True),
    ]
    seen = [module("")]
    for one in undo:
        one()
        seen.append(module(""))
    assert seen == ["hcab", "hcb", "hc", "h"] and set(vars(module)) == before


def test_copies_have_no_wrappers():
    plain, parametrized = nn.Linear(1, 1), nn.utils.parametrizations.weight_norm(nn.Linear(1, 1))
    for module in plain, parametrized:
        calls.wrap(module, lambda call, x: None)
    copies = [copy.copy(plain), copy.deepcopy(plain), pickle.loads(pickle.dumps(plain))]
    assert all(set(vars(one)) == set(vars(nn.Linear(1, 1))) for one in copies)
    assert all(one(torch.ones(1)) is not None for one in [*copies, copy.deepcopy(parametrized)])
    assert plain(torch.ones(1)) is parametrized(torch.ones(1)) is None


def test_a_wrapper_runs_untraced_however_its_module_is_compiled():
    def wrapper(call, x):
        seen.append(torch.compiler.is_compiling())
        return call(x)

    seen, early, late = [], nn.Sequential(nn.ReLU()), nn.Sequential(nn.ReLU())
    early.compile(backend="eager")
    outer = torch.compile(late, backend="eager")
    for module in early, late:
        calls.wrap(module, wrapper)
    outer(torch.ones(1))
    late.compile(backend="eager")
    for module in early, late:
        module(torch.ones(1))
    assert seen == [False] * 3
