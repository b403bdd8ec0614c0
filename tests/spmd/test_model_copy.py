"""A dry run's copy of a model shares only what it is told to."""

from torch import nn

from nbdist.spmd.model_copy import copy_model


def test_a_copy_has_no_hooks_and_the_tensors_that_it_is_given():
    model = nn.Sequential(nn.Identity(), nn.BatchNorm1d(1))
    model[0].register_forward_hook(lambda module, args, out: out + 1)
    twin = copy_model(model, lambda t: t if isinstance(t, nn.Parameter) else t.clone())
    assert (model[0](1), twin[0](1)) == (2, 1)
    assert twin[1].weight is model[1].weight
    assert twin[1].running_mean is not model[1].running_mean
    assert copy_model(model, lambda tensor: tensor, hooks=True)[0](1) == 2
