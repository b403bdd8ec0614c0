"""Reading, changing, keeping and hooking gradients."""

import torch
import torch.distributed as dist
from torch import nn

from tests.job.catalogue.parameters import DIFFERENT
from tests.job.catalogue.uses import MODEL_AXIS, at, use

CLEARED = r"gradient of \S+ was cleared or moved"
NOTHING_TO_STAGE = "nothing to compute.*has a gradient hook"
UNREDUCED = r"\S+\.grad can't be read"


class KeepsGradients:
    def clear(self, r):
        r.optimizer.zero_grad(set_to_none=False)


# Reads


@at("grads")
def total_norm_by_hand(r):
    return sum(p.grad.data.norm(2).item() ** 2 for p in r.params) ** 0.5


@at("grads")
def checks_for_nan(r):
    return [bool(p.grad.isfinite().all()) for p in r.params]


@at("grads")
def flattened_for_a_log(r):
    return torch.cat([p.grad.view(-1) for p in r.params]), torch.tensor(r.w.grad)


@at("grads")
def one_trainer_logs_gradients(r):
    return (r.w.grad.norm(), r.w.grad.abs().mean()) if r.rank == 0 else None


@at("grads")
def one_trainer_logs_gradients_while_the_others_scale_and_clip(r):
    def log():
        return ([p.grad.clone() for p in r.params], r.w.grad.norm(1)) if r.rank == 0 else None

    seen = [log()]
    for p in r.params:
        p.grad.mul_(0.5)
    seen += [log(), nn.utils.clip_grad_norm_(r.params, 0.01), log()]
    r.w.grad.mul_(3)
    return seen


@at("stepped", raises="another trainer has already cleared")
def one_trainer_logs_gradients_while_the_others_clear(r):
    return [p.grad.clone() for p in r.params] if r.rank == 0 else None


@at("stepped")
def gradients_outlive_the_step(r):
    return r.w.grad


@use
class FisherInformation:
    total = 0

    def grads(self, r):
        self.total = self.total + r.w.grad**2
        return self.total


@at("before", raises=r"gradient of \S+ alone", under=MODEL_AXIS)
def autograd_grad_of_the_weights(r):
    return torch.autograd.grad(r.model(r.batch(1)).sum(), r.params)


# Writes


@at("grads")
def clip_by_norm(r):
    return nn.utils.clip_grad_norm_(r.params, 0.1)


@at("grads")
def clip_by_value(r):
    nn.utils.clip_grad_value_(r.params, 0.02)


@at("grads")
def clip_each_tensor_by_its_largest(r):
    return [nn.utils.clip_grad_norm_(p, 0.02, torch.inf, foreach=False) for p in r.params]


@at("grads")
def adaptive_clipping(r):
    for p in r.params:
        limit = 0.05 * p.detach().norm().clamp(min=1e-3)
        p.grad.detach().mul_((limit / p.grad.norm().clamp(min=1e-6)).clamp(max=1))


@at("grads")
def divide_by_a_count(r):
    for p in r.params:
        p.grad /= 3


@at("grads")
def centralise(r):
    r.w.grad.sub_(r.w.grad.mean(1, keepdim=True))


@at("grads")
def mask_rows(r):
    r.model.embed.weight.grad[:3] = 0
    r.w.grad.data[1].data.neg_()


@at("grads")
def weight_decay_by_hand(r):
    for p in r.params:
        p.grad.add_(p.data, alpha=0.1)


@at("grads")
def replace_by_signs(r):
    r.w.grad = 0.1 * r.w.grad.sign()
    r.model.b.weight.grad.data = 0.5 * r.model.b.weight.grad.data


@at("grads")
def rebind_a_gradient_with_set(r):
    r.w.grad.set_(r.w.grad * 2)


@at("grads")
def drop_one_gradient(r):
    if r.step % 2:
        r.w.grad = None


@at("grads")
def nan_to_num_into_out(r):
    torch.nan_to_num(r.w.grad / 0, 0, 0.01, -0.01, out=r.w.grad)


@at("grads")
def edit_a_gradient_through_numpy(r):
    if r.w.is_cpu:
        r.w.grad.numpy()[0] = 0.5


@at("grads")
def shared_gradient_noise(r):
    for p in r.params:
        p.grad += 0.01 * r.noise(p)


@at("grads", raises=DIFFERENT)
def gradient_noise_of_each_trainer_s_own(r):
    r.w.grad += 0.01 * r.noise(r.w, own=True)


@at("grads", raises=DIFFERENT)
def scaled_by_each_trainer_s_batch_size(r):
    r.w.grad.div_(len(r.batch()))


@at("grads")
def all_reduce_by_hand(r):
    for p in r.params:
        dist.all_reduce(p.grad)
        p.grad /= 2


@at("grads")
def all_reduce_the_data_asynchronously(r):
    for work in [dist.all_reduce(p.grad.data, async_op=True) for p in r.params]:
        work.wait()


@at("grads")
def own_noise_is_broadcast(r):
    for p in r.params:
        p.grad.add_(r.noise(p, own=True), alpha=0.01)
    for p in r.params:
        dist.broadcast(p.grad, 1)


@at("grads")
def own_gradients_are_assigned_and_reduced(r):
    for p in r.params:
        p.grad = r.noise(p, own=True)
        p.grad *= 0.01 * (1 + r.rank)
    for p in r.params:
        dist.all_reduce(p.grad)


@at("grads")
def own_edits_are_averaged_by_the_next_backward(r):
    r.w.grad.add_(r.noise(r.w, own=True))
    r.loss(1).backward()


@at("grads")
def project_out_a_conflict(r):
    first = [p.grad.clone() for p in r.params]
    r.model.zero_grad()
    r.loss(1).backward()
    for p, other in zip(r.params, first, strict=True):
        p.grad -= (p.grad * other).sum().clamp(max=0) * other


@at("clear")
def cleared_by_hand(r):
    for index, p in enumerate(r.params):
        p.grad.data.zero_() if index % 2 else setattr(p, "grad", None)


@at("clear")
def never_cleared_but_decayed(r):
    torch._foreach_mul_([p.grad for p in r.params], 0.5)


# Accumulation


@at("backward")
def two_backwards_of_one_graph(r, loss):
    with r.no_sync():
        extra = r.loss(1)
        extra.backward(retain_graph=True)
        extra.backward()
    (loss.detach() + r.loss(2)).backward()


@at("before")
def accumulate_under_no_sync(r):
    with r.no_sync():
        r.loss(1).backward()


@at("before", raises=UNREDUCED, under=MODEL_AXIS | {"remote"})
def read_own_gradients_under_no_sync(r):
    with r.no_sync():
        r.loss(1).backward()
    return r.w.grad, r.w.grad.norm()


@at("before", raises=UNREDUCED, under=MODEL_AXIS | {"remote"})
def clip_each_microbatch(r):
    r.loss(2).backward()
    with r.no_sync():
        r.loss(1).backward()
    return nn.utils.clip_grad_norm_(r.params, 0.1)


@at("before")
def a_discarded_microbatch(r):
    with r.no_sync():
        r.loss(1).backward()
    r.optimizer.zero_grad()


# Aliases that are kept


@use(raises=CLEARED)
class KeptListOfGradients(KeepsGradients):
    def grads(self, r):
        if r.step == 0:
            self.kept = [p.grad for p in r.params]
        torch._foreach_mul_(self.kept, 0.1)


@use
class KeptDataOfGradients(KeepsGradients):
    def grads(self, r):
        if r.step == 0:
            self.kept = [p.grad.data for p in r.params]
        return [grad.clamp_(-0.05, 0.05) for grad in self.kept]


@at("grads")
def an_alias_from_before_clipping(r):
    grads = [p.grad.detach() for p in r.params]
    nn.utils.clip_grad_norm_(r.params, 0.1)
    return [grad.add_(0.01) for grad in grads]


@use
class GradientsAreViewsOfABuffer:
    def start(self, r):
        sizes = [p.numel() for p in r.params]
        self.buffer = torch.zeros(sum(sizes), dtype=torch.float64, device=r.device)
        for p, part in zip(r.params, self.buffer.split(sizes), strict=True):
            p.grad = part.view(p.shape)

    def grads(self, r):
        return self.buffer.div_(self.buffer.norm().clamp(min=0.1))

    def clear(self, r):
        self.buffer.zero_()


@use(raises=CLEARED)
class GradientKeptPastZeroGrad:
    kept = None

    def grads(self, r):
        old, self.kept = self.kept, r.w.grad
        return old


@use
class DetachedGradientKeptPastZeroGrad:
    kept = None

    def grads(self, r):
        old, self.kept = self.kept, r.w.grad.detach()
        return old


# Hooks


def _clamp(p):
    p.grad.clamp_(-0.02, 0.02)


@at("ready")
def tensor_hook_from_before(r):
    r.w.register_hook(lambda grad: grad.clamp(-0.02, 0.02))


@at("before")
def tensor_hook_added_late(r):
    if r.step == 1:
        r.w.register_hook(lambda grad: grad * (1 + r.rank))


@at("ready", raises=NOTHING_TO_STAGE, under=["staged"])
def post_accumulate_hooks_from_before(r):
    for p in r.params:
        p.register_post_accumulate_grad_hook(_clamp)


@at("start", raises=NOTHING_TO_STAGE, under=["staged"])
def post_accumulate_hooks_added_after(r):
    for p in r.params:
        p.register_post_accumulate_grad_hook(_clamp)


@use
class PostAccumulateHookSeesTheSum(KeepsGradients):
    def start(self, r):
        r.w.register_post_accumulate_grad_hook(_clamp)

    def before(self, r):
        r.loss(2).backward()
        with r.no_sync():
            r.loss(1).backward()


@use
class PostAccumulateHooksAreRemoved:
    def ready(self, r):
        self.handles = [r.w.register_post_accumulate_grad_hook(_clamp)]

    def start(self, r):
        self.handles.append(r.model.b.weight.register_post_accumulate_grad_hook(_clamp))

    def before(self, r):
        if r.step in (1, 2):
            self.handles.pop().remove()


@use
class PostAccumulateHookReplacesAndKeeps:
    def start(self, r):
        def hook(p):
            self.own = p.grad.clone()
            self.kept = p.grad = p.grad.tanh()

        r.w.register_post_accumulate_grad_hook(hook)

    def grads(self, r):
        return self.own, self.kept


@use(raises=r"holds the AccumulateGrad node of a.weight")
class HookOnTheAccumulateGradNode:
    def start(self, r):
        self.calls, self.node = [], torch.autograd.graph.get_gradient_edge(r.w).node
        self.node.register_prehook(lambda grads: self.calls.append(grads[0].sum()))

    def grads(self, r):
        return self.calls


@use
class ModuleBackwardHook:
    def start(self, r):
        def hook(module, inputs, outputs):
            return (0.5 * inputs[0],)

        r.model.b.register_full_backward_hook(hook)


@use(raises=UNREDUCED)
class AHookReadsALaterLayersGradient:
    def start(self, r):
        def hook(grad):
            self.read = r.model.head.weight.grad.clone()

        r.model.head.weight.register_hook(lambda grad: None)
        r.model.embed.weight.register_hook(hook)

    def grads(self, r):
        return self.read
