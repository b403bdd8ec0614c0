"""Each test fails if PyTorch changes a private API that jobs rely on."""

import torch
from torch import nn

from nbdist._torch import autograd


def test_after_backward_runs_once_all_gradients_are_in():
    a, b = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    seen = []

    def hook(grad):
        seen.append(autograd.in_backward())
        autograd.after_backward(lambda: seen.append((a.grad.item(), b.grad.item())))

    loss = 2 * a + 3 * b
    loss.register_hook(hook)
    loss.backward()
    assert seen == [True, (2, 3)] and not autograd.in_backward()


def test_views_share_version_base_and_memory():
    tensor = torch.zeros(4)
    assert not autograd.is_aliased(tensor)
    view, before = tensor[1:], autograd.version(tensor)
    view.detach().add_(1)
    assert autograd.version(tensor) > before
    assert autograd.base(view) is tensor and autograd.is_aliased(tensor)
    del view
    assert not autograd.is_aliased(tensor)


def test_saved_tensor_hooks_are_seen():
    assert autograd.can_hook_saved_tensors()
    with torch.autograd.graph.save_on_cpu():
        assert not autograd.can_hook_saved_tensors()
    with torch.autograd.graph.disable_saved_tensors_hooks("no"):
        assert not autograd.can_hook_saved_tensors()


def test_foreach_functions_reach_a_subclass_unless_unintercepted():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)

    watched, one = torch.ones(2).as_subclass(Watched), torch.ones(1)
    calls = {
        autograd.foreach_norm: (),
        autograd.foreach_mul_: (2.0,),
        autograd.foreach_zero_: (),
        autograd.unscale_and_check_: (one, one),
    }
    for func, args in calls.items():
        func([watched], *args)
    with autograd.unintercepted():
        assert watched.sum() == 2
    assert seen == list(calls)


def test_modules_show_their_buffers_and_initialisers():
    norm, attention = nn.BatchNorm1d(2), nn.MultiheadAttention(2, 1)
    assert autograd.own_buffers(norm)["running_mean"] is norm.running_mean
    before = attention.in_proj_weight.clone()
    autograd.initialiser(attention)()
    assert not torch.equal(before, attention.in_proj_weight)
    assert autograd.leaves({"a": (1, [2])}) == [1, 2]


def test_a_parameter_leaves_meta_with_its_identity_and_hooks():
    layer, seen = nn.LSTM(1, 1, device="meta"), []
    param = layer.bias_hh_l0
    param.register_hook(seen.append)
    param.register_post_accumulate_grad_hook(seen.append)
    autograd.leave_meta(param, torch.ones(4))
    param.sum().backward()
    assert len(seen) == 2 and seen[1] is layer.bias_hh_l0 and param.grad.is_cpu
    assert list(autograd.own_modules(nn.Sequential(layer, layer))) == ["0", "1"]
    assert autograd.map_tensors(torch.Tensor, len, {"a": (1, [param])}) == {"a": (1, [4])}


def test_a_function_is_applied_without_its_wrapper():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    x = torch.ones(2, requires_grad=True)
    autograd.direct_apply(Double)(x).sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_clipping_passes_a_registered_subclass_to_foreach_ops():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    autograd.support_foreach(Watched)
    torch.nn.utils.get_total_norm([torch.ones(2).as_subclass(Watched)])
    assert autograd.foreach_norm in seen


def test_optimizers_may_use_foreach_ops_on_a_registered_class():
    from torch.optim.optimizer import _default_to_fused_or_foreach

    class OnGpu(nn.Parameter):
        device = torch.device("cuda")

    params = [OnGpu(torch.ones(1))]
    assert _default_to_fused_or_foreach(params, False) == (False, False)
    autograd.support_foreach_steps(OnGpu)
    assert _default_to_fused_or_foreach(params, False) == (False, True)


def test_a_leaf_s_hooks_and_final_callbacks_are_no_backward_op():
    leaf, seen = torch.ones(1, requires_grad=True), {}

    def note(where):
        return lambda *_: seen.update({where: autograd.in_backward_op()})

    leaf.register_hook(note("before"))
    leaf.register_post_accumulate_grad_hook(note("after"))
    output = leaf * 2
    output.grad_fn.register_prehook(note("op"))
    output.register_hook(lambda _: autograd.after_backward(note("end")))
    output.backward()
    assert seen == {"op": True, "before": False, "after": False, "end": False}
    assert not autograd.in_backward_op()


def test_the_fused_ops_on_lists():
    tensors = [torch.zeros(2, dtype=torch.uint8)]
    autograd.foreach_copy_(tensors, [torch.tensor([1, 2], dtype=torch.uint8)])
    autograd.foreach_add_(tensors, tensors)
    assert autograd.foreach_max(tensors)[0] == 4


def test_backward_tells_whether_it_retains_the_graph():
    seen, x = [], torch.ones((), requires_grad=True)
    y = x * x
    y.register_hook(lambda grad: seen.append(autograd.retains_graph()))
    y.backward(retain_graph=True)
    y.backward()
    assert seen == [True, False]
