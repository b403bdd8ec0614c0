import torch
from torch import nn

from nbdist._torch import autograd, meta, tensors


def test_initialisers_that_skip_a_meta_tensor_are_announced():
    seen, tensor = [], torch.empty(2, 2, 1, device="meta")
    undoing = meta.patch_skipping_initialisers(seen.append)
    try:
        nn.init.trunc_normal_(tensor)
        nn.init.orthogonal_(tensor)
        nn.init.dirac_(tensor)
        nn.init.sparse_(tensor[..., 0], 0.5)
    finally:
        for undo in undoing:
            undo()
    assert len(seen) == 4


def test_a_witness_sees_writes_through_data():
    witnesses, assigned = [], []
    param = nn.Parameter(torch.empty(2, device="meta"))
    meta.watch_data(
        lambda _, data: witnesses.append(meta.version_of(data)), lambda _, d: assigned.append(d)
    )
    try:
        param.data[0].zero_()
        param.data = param.data + 1
    finally:
        meta.unwatch_data()
    assert [autograd.version(one) for one in witnesses] == [1, 0]
    assert len(assigned) == 1 and witnesses[0].untyped_storage() is not param.untyped_storage()


def test_which_next_nodes_python_holds():
    a, b = (torch.ones(1, requires_grad=True) for _ in range(2))
    total, node = torch.cat([a, b, torch.ones(1)]), torch.autograd.graph.get_gradient_edge(b).node
    assert tensors.held_next_nodes(total.grad_fn) == [False, True, False]
    del node
