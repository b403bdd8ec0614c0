"""Whole techniques from papers and libraries, and habits of code that has grown over time."""

import copy
import io
import pickle

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

from tests.job.catalogue.uses import ELSEWHERE, MODEL_AXIS, at, use

DIFFERENT = r"trainers have changed \S+ in different ways"
ALONE = r"gradient of \S+ alone"
NOT_HERE = r"optimizer state of \S+ is not on this trainer"


# Weights that are swapped, shadowed and restored


@use
class EmaWeightsAreSwappedInForEvaluation:
    def start(self, r):
        self.shadow = [p.data.clone() for p in r.params]

    def stepped(self, r):
        for p, shadow in zip(r.params, self.shadow, strict=True):
            shadow.lerp_(p.data, 0.5)
        for index, p in enumerate(r.params):
            p.data, self.shadow[index] = self.shadow[index], p.data
        with torch.no_grad():
            output = r.model(r.batch(1))
        for index, p in enumerate(r.params):
            p.data, self.shadow[index] = self.shadow[index], p.data
        return output


@use
class BinaryConnect:
    """The signs compute, and the real weights take the update."""

    def before(self, r):
        self.real = r.w.data
        r.w.data = self.real.sign()

    def grads(self, r):
        r.w.data = self.real


@use
class WeightNoiseIsUndoneBeforeTheStep:
    def before(self, r):
        self.noise = 0.1 * r.noise(r.w)
        r.w.data.add_(self.noise)

    def grads(self, r):
        r.w.data.sub_(self.noise)


@use(raises=DIFFERENT, under=MODEL_AXIS)
class OwnWeightNoiseIsUndoneByACopy:
    def before(self, r):
        self.clean = r.w.detach().clone()
        r.w.data.add_(r.noise(r.w, own=True), alpha=0.1)

    def grads(self, r):
        r.w.data.copy_(self.clean)


@use
class MasterCopiesTakeTheUpdate:
    def start(self, r):
        self.masters = [p.detach().clone().requires_grad_() for p in r.params]
        self.optimizer = optim.Adam(self.masters, 0.01)

    def update(self, r):
        for master, p in zip(self.masters, r.params, strict=True):
            master.grad = p.grad
        self.optimizer.step()
        torch._foreach_copy_([p.data for p in r.params], [m.data for m in self.masters])


@use
class AMomentumEncoderInTheModel:
    def build(self, r):
        r.model.teacher = copy.deepcopy(r.model.a).requires_grad_(False)

    @staticmethod
    def forward(model, x):
        for mine, theirs in zip(model.teacher.parameters(), model.a.parameters(), strict=True):
            mine.data = 0.9 * mine.data + 0.1 * theirs.data
        return x + model.teacher(x)[:, :6]


@use
class ElasticWeightConsolidation:
    def start(self, r):
        self.anchors = {}

    def grads(self, r):
        if r.step == 0:
            self.anchors = {p: (p.detach().clone(), p.grad.square()) for p in r.params}

    def loss(self, r):
        return sum((f * (p - old).square()).sum() for p, (old, f) in self.anchors.items())


@use
class ReptileMovesTowardsTheAdaptedWeights:
    def before(self, r):
        self.old = copy.deepcopy(r.model.state_dict())

    def stepped(self, r):
        new = r.model.state_dict()
        r.model.load_state_dict({name: torch.lerp(self.old[name], new[name], 0.5) for name in new})


@at("stepped")
def a_low_rank_update_is_merged_and_unmerged(r):
    delta = r.noise(r.w[:, :1]) @ r.noise(r.w[:1])
    r.w.data += delta
    with torch.no_grad():
        output = r.model(r.batch(1))
    r.w.data -= delta
    return output


@at("stepped")
@torch.no_grad()
def weights_of_two_layers_are_exchanged(r):
    first, second = r.model.b.bias, r.model.norm.bias
    first.data, second.data = second.data, first.data


@at("stepped")
@torch.no_grad()
def one_layer_is_copied_into_another(r):
    r.model.b.weight.copy_(r.w.T)
    r.w.mul_(0.9)


@at("stepped")
def dead_units_are_reinitialised(r):
    dead = r.w.data.norm(dim=1).topk(2, largest=False).indices
    r.w.data[dead] = r.noise(r.w)[:2]
    r.model.b.weight.data.index_fill_(1, dead, 0)
    r.model.a.bias.data[dead] *= 0


@at("stepped")
def rows_are_changed_in_a_loop(r):
    for row in r.w.data:
        row /= row.norm()
    for part in r.model.b.weight.data.chunk(2):
        part.sub_(part.mean())
    r.model.head.weight.data.diagonal().fill_(0.3)


@at("before")
def reset_through_apply(r):
    if r.step == 2:
        torch.manual_seed(5)
        r.model.apply(lambda one: one.reset_parameters() if isinstance(one, nn.Linear) else None)
        nn.init.orthogonal_(r.model.head.weight)
        nn.init.trunc_normal_(r.model.embed.weight)


@at("before")
def part_of_a_checkpoint_is_loaded_into_a_submodule(r):
    r.model.a.load_state_dict({"weight": r.noise(r.w)}, strict=False)


@at("stepped")
def the_model_is_pickled(r):
    hooks, r.model.extras = r.model.extras, []
    torch.save(r.model, file := io.BytesIO())
    r.model.extras = hooks
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    return loaded(r.batch(1)), pickle.loads(pickle.dumps(r.model.a)).weight


@at("stepped")
def a_shallow_copy_shares_the_weights(r):
    other = copy.copy(r.model.a)
    other.bias.data.mul_(0.5)
    nn.Parameter(r.w.data).data.mul_(0.9)


@at("stepped")
def quantised_in_place(r):
    for p in r.params:
        scale = p.data.abs().max() / 127 + 1e-9
        p.data.div_(scale).round_().mul_(scale)


@at("stepped")
def an_edit_through_dlpack(r):
    torch.from_dlpack(r.w.detach()).mul_(0.9)


@at("stepped")
def an_edit_of_the_bits(r):
    r.w.data.view(torch.int64).bitwise_and_(-(1 << 40))


@at("stepped")
def two_entries_are_exchanged_in_each_of_two_rows(r):
    """Sums over rows and over columns stay as they were."""
    data = r.w.data
    data.data[:2, :2] = torch.tensor([[1.0, 2.0], [2.0, 1.0]])
    r.model(r.batch(1))
    data.data[:2, :2] = torch.tensor([[2.0, 1.0], [1.0, 2.0]])


# Gradients


@use(raises=ALONE + "|b runs on .* differentiated twice", under=MODEL_AXIS | {"remote"})
class AnInnerStepIsDifferentiated:
    def before(self, r):
        own = dict(r.model.named_parameters())
        inner = torch.func.functional_call(r.model, own, r.batch(1)).square().mean()
        grads = torch.autograd.grad(inner, list(own.values()), create_graph=True, allow_unused=True)
        fast = {n: p if g is None else p - 0.1 * g for (n, p), g in zip(own.items(), grads)}  # noqa: B905
        outer = torch.func.functional_call(r.model, fast, r.batch(2)).square().mean()
        return torch.autograd.grad(outer, r.w)


@at("loss", raises="a.weight has been replaced by a plain tensor", under=["remote"])
def a_layer_is_called_with_computed_weights(r):
    x = torch.ones(6, dtype=torch.float64, device=r.device)
    return torch.func.functional_call(r.model.a, {"weight": r.w.tanh()}, x).square().mean()


@use(raises="a runs on .* torch.jit.trace", under=["remote"])
class ALayerIsTraced:
    """The trace follows the weights as they train."""

    def stepped(self, r):
        self.x = torch.ones(6, dtype=torch.float64, device=r.device)
        if r.step == 2:  # after every edit, which would make it raise
            self.traced = torch.jit.trace(r.model.a, self.x, check_trace=False)

    def end(self, r):
        return self.traced(2 * self.x), torch.jit.trace(r.model.a, self.x)(2 * self.x)


@at("loss")
def a_penalty_on_the_gradient_of_an_input(r):
    x = r.noise(r.model.b.weight.new_empty(3, 6), own=True).requires_grad_()
    (slope,) = torch.autograd.grad(F.linear(x, r.w).tanh().sum(), x, create_graph=True)
    return slope.square().mean()


@at("backward", raises=ALONE, under=MODEL_AXIS)
def backward_with_a_seed_and_inputs(r, loss):
    torch.autograd.backward([loss], [loss.new_tensor(0.5)], inputs=r.params)


@use(raises=r"gradient of \S+ was cleared or moved")
class GradientsAreAccumulatedInLists:
    def before(self, r):
        r.loss(1).backward()
        self.first = [p.grad for p in r.params]
        for p in r.params:
            p.grad = None

    def grads(self, r):
        for p, first in zip(r.params, self.first, strict=True):
            if first is not None:
                p.grad = (p.grad + first) / 2


@at("grads")
def gradients_are_written_back_from_one_vector(r):
    owners = [p for p in r.params if p.grad is not None]
    flat = torch.cat([p.grad.view(-1) for p in owners])
    for p, part in zip(owners, flat.split([p.numel() for p in owners]), strict=True):
        p.grad = part.view_as(p)
    flat.clamp_(-0.05, 0.05)


@at("grads")
def the_data_of_a_gradient_is_assigned(r):
    r.w.grad.data = r.w.grad.data * 0.5
    r.model.b.weight._grad = r.model.b.weight.grad.sign()


@at("grads")
def two_layers_share_one_gradient(r):
    r.model.b.bias.grad = r.model.norm.bias.grad
    r.model.norm.bias.grad.mul_(0.5)


@use
class TopKWithErrorFeedback:
    def start(self, r):
        self.rest = torch.zeros_like(r.w)

    def grads(self, r):
        grad = r.w.grad.add_(self.rest)
        small = grad.abs() < grad.abs().flatten().kthvalue(30).values
        self.rest = grad * small
        grad.masked_fill_(small, 0)


@use
class LossScaling:
    def start(self, r):
        self.scaler = torch.amp.GradScaler(r.device.type, init_scale=4.0, growth_interval=1)

    def backward(self, r, loss):
        self.scaler.scale(loss).backward()

    def update(self, r):
        if r.step == 1:
            r.w.grad[0, 0] = torch.inf
        self.scaler.step(r.optimizer)
        self.scaler.update()
        return self.scaler.get_scale()


@at("grads")
def a_layer_is_frozen_between_backward_and_the_step(r):
    r.w.requires_grad_(False)
    r.w.grad.mul_(2)
    r.w.requires_grad_(True)


@use
class AHookIsRemovedAgain:
    def before(self, r):
        self.handle = r.w.register_hook(lambda grad: grad * (r.step + r.rank))

    def grads(self, r):
        self.handle.remove()


@use
class KroneckerFactorsFromModuleHooks:
    def start(self, r):
        self.seen = {}
        layer = r.model.b
        layer.register_forward_pre_hook(lambda _, args: self.seen.update(x=args[0].detach()))
        layer.register_full_backward_hook(lambda _, __, out: self.seen.update(g=out[0]))

    def grads(self, r):
        return self.seen["g"].T @ self.seen["x"]


@use(raises="given a gradient hook or retain_grad", under=MODEL_AXIS)
class FeaturesFromAHookJoinTheLoss:
    def start(self, r):
        self.features = []
        r.model.a.register_forward_hook(lambda _, __, output: self.features.append(output))

    def loss(self, r):
        self.feature = self.features[-1]
        self.feature.retain_grad()
        self.features.clear()
        return self.feature.abs().mean()

    def grads(self, r):
        return self.feature.grad


# Modules


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        ctx.weight = weight
        return x @ weight.sign().T

    @staticmethod
    def backward(ctx, grad):
        return -grad @ ctx.weight, grad.T @ ctx.saved_tensors[0]


@at("forward")
def a_custom_function_keeps_a_weight_on_its_context(model, x):
    return x + _Reversed.apply(x, model.a.weight)[:, :6]


@at("forward")
def a_straight_through_estimator(model, x):
    weight = model.a.weight
    return x + F.linear(x, weight + (weight.round(decimals=1) - weight).detach())[:, :6]


@at("forward")
def activations_are_kept_on_the_cpu(model, x):
    with torch.autograd.graph.save_on_cpu():
        return x + model.b(model.a(x))


@at("forward")
def weights_are_stacked_and_compared(model, x):
    both = torch.stack([model.a.weight, model.b.weight.T])
    return x * torch.einsum("kij,kij->j", both, both) if both.abs().max() > 0.1 else x


@use
class DataDependentInitialisation:
    @staticmethod
    def forward(model, x):
        if not hasattr(model, "started"):
            model.started, mean = True, model.a(x).detach().mean(0)
            dist.all_reduce(mean)
            model.a.bias.data.sub_(mean / 2)
        return x


@use
class ACodebookInABuffer:
    def build(self, r):
        r.model.register_buffer("codes", r.noise(r.model.norm.bias))

    @staticmethod
    def forward(model, x):
        model.codes.data.mul_(0.9).add_(x.detach().mean(0), alpha=0.1)
        return x + model.codes


@use
class ABufferIsRegisteredLater:
    def before(self, r):
        if r.step == 1:
            r.model.norm = nn.Sequential(r.model.norm, r.made(nn.BatchNorm1d(6, affine=False)))
            r.rewrap()

    def end(self, r):
        with torch.no_grad():
            return r.call.eval()(r.batch())


@use
class ATransposedViewIsKeptAsAnAttribute:
    def start(self, r):
        r.model.decoder = r.model.embed.weight.detach().T

    def loss(self, r):
        return (r.model.norm.weight @ r.model.decoder).square().mean()


@at("build", raises=r"shares its \.data with")
def two_parameters_share_memory(r):
    r.model.norm.bias = nn.Parameter(r.model.b.bias.data)


@at("build")
def a_weight_that_is_not_contiguous(r):
    r.model.a.weight = nn.Parameter(r.w.data.T.contiguous().T)


@at("build")
def an_embedding_with_a_largest_norm(r):
    r.model.embed.max_norm, r.model.embed.padding_idx = 100.0, 0


@at("build")
def orthogonal_and_cached(r):
    parametrizations.orthogonal(r.model.head)
    plain = r.model.head.forward
    r.model.head.forward = lambda x: parametrize.cached()(plain)(x)


@at("build")
def pruned_from_the_start(r):
    prune.ln_structured(r.model.b, "weight", 0.3, 2, 0)


@at("build")
def a_list_of_parameters_and_a_scalar(r):
    r.model.gains = nn.ParameterList([r.w.new_ones(()), r.w.new_ones(0), r.w.new_ones(1, 1, 6)])
    r.model.norm.register_forward_hook(
        lambda _, __, y: y * r.model.gains[0] * r.model.gains[2][0] + r.model.gains[1].sum()
    )


@use
class ACheckpointedRecurrentLayer:
    def build(self, r):
        r.model.cell = r.made(nn.GRU(6, 6))

    @staticmethod
    def forward(model, x):
        model.cell.flatten_parameters()
        return checkpoint(lambda x: model.cell(x)[0], x, use_reentrant=False)


# Optimizers


class _Lookahead(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                slow = state.setdefault("slow", p.detach().clone())
                state["count"] = state.get("count", 0) + 1
                p.data = p.data - group["lr"] * p.grad
                if state["count"] % 2 == 0:
                    p.copy_(slow.lerp_(p, 0.5))
                p.grad.mul_(0.5)


@use
class AnOptimizerAssignsDataAndChangesGradients:
    def optimize(self, r):
        return _Lookahead(r.params)

    def stepped(self, r):
        return r.w.grad


@at("before")
def parameters_move_between_groups(r):
    if r.step == 1:
        group = r.optimizer.param_groups[0]
        group["params"] = [p for p in group["params"] if p is not r.w]
        r.optimizer.add_param_group({"params": [r.w], "lr": 0.01})


@at("before")
def one_parameter_takes_another_s_place_in_a_group(r):
    params = r.optimizer.param_groups[0]["params"]
    if r.step == 0:
        r.spare = params.pop(1)
    if r.step == 2:
        r.optimizer.state.pop(params[0], None)
        params[0] = r.spare


@at("before")
def momentum_is_switched_off_and_on(r):
    for group in r.optimizer.param_groups:
        group.update(momentum=0.5 * (r.step % 2), weight_decay=0.1 * r.step, maximize=r.step == 3)


@at("before")
def the_state_is_replaced_by_a_new_dict(r):
    if r.step == 2:
        r.optimizer.state = type(r.optimizer.state)(dict)


@use
class TheOptimizerIsBuiltAnewEachEpoch:
    def before(self, r):
        if r.step == 2:
            r.optimizer = optim.Adam(r.params, 0.01)


@use
class ATensorLearningRateIsChangedInPlace:
    def optimize(self, r):
        self.lr = torch.tensor(0.01, dtype=torch.float64)
        return optim.Adam(r.params, self.lr)

    def stepped(self, r):
        self.lr.mul_(0.5)


@at("stepped")
def the_optimizer_is_deep_copied(r):
    twin = copy.deepcopy(r.optimizer)
    return twin.state_dict()["state"], twin.param_groups[0]["params"]


@at("stepped", raises=NOT_HERE, under=ELSEWHERE)
def all_momenta_are_zeroed(r):
    for state in r.optimizer.state.values():
        for value in state.values():
            value.zero_()
