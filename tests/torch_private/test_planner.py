"""The private APIs behind a fake-tensor run still behave as it expects."""

import pytest
import torch
import torch.nn.functional as F

from nbdist._torch import planner


def work(x):
    """Twice, so that the second round takes the shortcuts."""
    for _ in range(2):
        y = (x.t() @ x).view(2, 2, 4).transpose(0, 1)[:, 1:].exp().expand(3, 2, 1, 4)
        z = (y * torch.ones(4)).detach().half()
    return y, z


def test_fakes_give_the_shapes_and_counts_of_real_tensors():
    real = torch.ones(3, 4)
    with planner.KernelCounter() as expected:
        wanted = work(real)
    with planner.fakes() as fake:
        x = fake(real)
        with planner.KernelCounter() as counter:
            got = work(x)
        assert planner.storage_id(x.t()) == planner.storage_id(x) != planner.storage_id(x + 1)
        with pytest.raises(planner.NEEDS_VALUES):
            x.sum().item()
    for ours, theirs in zip(got, wanted, strict=True):
        assert planner.is_fake(ours) and ours.device == theirs.device
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert counter.flops == expected.flops == 2 * 2 * 4 * 3 * 4
    assert (counter.ops, counter.touched, counter.peak) == (
        expected.ops,
        expected.touched,
        expected.peak,
    )


def test_the_peak_counts_only_what_is_alive():
    x = torch.ones(100)
    with planner.KernelCounter() as counter:
        for _ in range(5):
            x = x + 1
    assert counter.peak == counter.level() == 800
    assert counter.level() == 400


def test_attention_on_the_cpu_has_flops():
    q = torch.ones(1, 2, 8, 4)
    with planner.KernelCounter() as counter:
        F.scaled_dot_product_attention(q, q, q)
    assert counter.flops == 2 * 2 * (2 * 8 * 8 * 4)


def test_autograd_numbers_its_nodes_in_order():
    x = torch.ones(1, requires_grad=True).exp()
    mark = planner.next_sequence_nr()
    assert planner.sequence_nr(x.grad_fn) < mark == planner.sequence_nr(x.sin().grad_fn)
