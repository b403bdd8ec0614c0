"""Reading, changing and keeping parameters."""

import copy
import io

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from tests.job.catalogue.uses import at, use

DIFFERENT = r"changed \S+.* in different ways"

# Reads


@at("loss")
def l2_term(r):
    return 0.01 * sum(p.square().sum() for p in r.params)


@at("loss")
def l1_term_of_one_vector(r):
    return 0.01 * parameters_to_vector(r.params).abs().sum()


@at("loss")
def orthogonality_term(r):
    return 0.01 * (r.w.T @ r.w - torch.eye(6, device=r.device)).square().sum()


@use
class DistanceFromTheStart:
    def start(self, r):
        self.first = [p.detach().clone() for p in r.params]

    def loss(self, r):
        return sum(F.mse_loss(p, q) for p, q in zip(r.params, self.first, strict=True))


@at("stepped")
def copy_constructors(r):
    return (
        torch.tensor(r.w),
        torch.as_tensor(r.w, dtype=torch.float32),
        torch.asarray(r.w, copy=True),
        r.w.new_tensor(r.w),
        torch.Tensor(r.w.float().cpu()),
    )


@at("stepped")
def statistics_for_a_log(r):
    return r.w.norm().item(), r.w.mean(), r.w.std(), r.w.abs().max(), r.w.tolist()


@at("stepped")
def histogram_through_numpy(r):
    return torch.from_numpy(r.w.detach().cpu().numpy()).histc(4)


@at("stepped")
def one_trainer_reads_alone(r):
    return r.w.sum() if r.rank == 0 else None


@at("stepped")
def saved_and_loaded(r):
    file = io.BytesIO()
    torch.save([r.w, dict(r.model.state_dict())], file)
    file.seek(0)
    return torch.load(file)


@at("stepped")
def deep_copy_evaluates(r):
    return copy.deepcopy(r.model)(r.batch(1))


@at("before")
def conversions_that_change_nothing(r):
    r.model.to(r.device).double()
    return r.w.to(r.device) is r.w


@at("stepped")
def vmap_over_rows(r):
    return torch.vmap(lambda row: row.square().sum())(r.w)


FUNC = r"a runs on ps0\S*, where torch.func"


@at("stepped", raises=FUNC, under=["remote"])
def func_grad_of_a_module(r):
    def loss(params):
        x = torch.ones(2, 6, dtype=torch.float64, device=r.device)
        return torch.func.functional_call(r.model.a, params, x).square().sum()

    return torch.func.grad(loss)(dict(r.model.a.named_parameters()))


@at("stepped", raises=FUNC, under=["remote"])
def jacobian_with_closed_over_weights(r):
    return torch.func.jacrev(r.model.a)(torch.ones(6, dtype=torch.float64, device=r.device))


@at("stepped")
def gathered_from_all_trainers(r):
    parts = [torch.empty_like(r.w) for _ in range(2)]
    dist.all_gather(parts, r.w)
    return parts


def _scripted_penalty(weight: torch.Tensor) -> torch.Tensor:
    return (weight.t() @ weight).sum() * 0.01


@at("loss")
def script_function_on_a_weight(r):
    return torch.jit.script(_scripted_penalty)(r.w)


# Writes


@at("stepped")
def clamp_through_data(r):
    for p in r.params:
        p.data.clamp_(-0.3, 0.3)


@at("stepped")
def decay_with_augmented_assignment(r):
    for p in r.params:
        p.data -= 0.01 * p.data


@at("stepped")
@torch.no_grad()
def decay_with_foreach(r):
    torch._foreach_mul_(r.params, 0.99)


@at("stepped")
@torch.no_grad()
def normalise_into_out(r):
    torch.div(r.w, r.w.norm(dim=1, keepdim=True), out=r.w)


@at("stepped")
@torch.no_grad()
def prune_by_indexing(r):
    r.w[r.w.abs() < 0.1] = 0
    r.model.embed.weight[0].zero_()


@at("stepped")
def assign_new_data(r):
    r.w.data = r.w.data.renorm(2, 0, 0.5)


@at("stepped")
def edit_through_numpy(r):
    if r.w.is_cpu:
        r.w.detach().numpy()[1] *= 0.5


@at("stepped", raises=r"set_\(\) can't rebind a.weight")
@torch.no_grad()
def rebind_with_set(r):
    r.w.set_(r.w * 0.9)
    r.rewrap()


@at("stepped")
def transposed_twice_in_place(r):
    r.w.data = r.w.data.t().mul(0.9).t_()


@at("before")
def reinitialise_with_one_seed(r):
    if r.step == 2:
        torch.manual_seed(5)
        nn.init.orthogonal_(r.w)
        r.model.head.reset_parameters()


@at("before")
def reinitialise_and_broadcast(r):
    if r.step == 2:
        r.w.data.copy_(r.noise(r.w, own=True))
        r.model.head.weight.sum()
        dist.broadcast(r.w.data, 0)


@at("before")
@torch.no_grad()
def trainer0_loads_and_broadcasts(r):
    for p in r.params if r.rank == 0 else ():
        p.copy_(0.3 * r.noise(p))
    for p in r.params:
        dist.broadcast(p, 0)


@at("stepped")
@torch.no_grad()
def average_the_replicas(r):
    for p in r.params:
        p.add_(r.noise(p, own=True), alpha=0.01)
    for p in r.params:
        dist.all_reduce(p)
        p /= 2


@at("stepped", raises=DIFFERENT)
def noise_of_each_trainer_s_own(r):
    r.w.data.add_(r.noise(r.w, own=True), alpha=0.01)


@at("stepped", raises=DIFFERENT)
def a_write_on_one_trainer_only(r):
    if r.rank == 1:
        r.w.data.mul_(0.5)


@at("stepped")
def two_writes_with_no_exchange_between(r):
    first, second = r.noise(r.w), r.noise(r.w) * 0.2
    r.w.data = first
    alone = [p.sum() for p in reversed(r.params)] if r.rank == 0 else None
    r.w.data = second
    return alone


@at("stepped")
def one_trainer_tries_other_weights(r):
    if r.rank == 0:
        backup = [p.data.clone() for p in r.params]
        for p in r.params:
            p.data.mul_(0.5)
        sums = [p.sum() for p in r.params]
        for p, old in zip(r.params, backup, strict=True):
            p.data.copy_(old)
        return sums


@at("stepped")
def round_trip_through_a_vector(r):
    vector_to_parameters(0.99 * parameters_to_vector(r.params).detach(), r.params)


@at("before")
def load_a_scaled_state_dict(r):
    r.model.load_state_dict({k: 0.9 * v for k, v in r.model.state_dict().items()})


@at("before")
def edit_the_state_dict_in_place(r):
    r.model.state_dict()["b.weight"].mul_(0.9)


@use
class MovingAverageSwappedInForEvaluation:
    def start(self, r):
        self.average = [p.detach().clone() for p in r.params]

    @torch.no_grad()
    def stepped(self, r):
        torch._foreach_lerp_(self.average, r.params, 0.5)
        backup = [p.data for p in r.params]
        for p, average in zip(r.params, self.average, strict=True):
            p.data = average
        output = r.model(r.batch(1))
        for p, old in zip(r.params, backup, strict=True):
            p.data = old
        return output, self.average


@use
class Lookahead:
    def start(self, r):
        self.slow = [p.data.clone() for p in r.params]

    def stepped(self, r):
        for p, slow in zip(r.params, self.slow, strict=True) if r.step % 2 else ():
            p.data.copy_(slow.lerp_(p.data, 0.5))


@at("grads")
def sharpness_aware_second_pass(r):
    with torch.no_grad():
        shifts = [0.05 * p.grad for p in r.params]
        torch._foreach_add_(r.params, shifts)
    r.optimizer.zero_grad()
    r.loss().backward()
    with torch.no_grad():
        torch._foreach_sub_(r.params, shifts)


@at("grads")
def adversarial_embeddings(r):
    weight = r.model.embed.weight
    backup = weight.data.clone()
    weight.data.add_(0.1 * weight.grad / weight.grad.norm())
    r.loss(1).backward()
    weight.data = backup


@at("update")
@torch.no_grad()
def update_by_hand(r):
    for p in r.params:
        p -= 0.1 * p.grad


# Aliases that are kept


@use
class KeptDataIsWritten:
    def start(self, r):
        self.kept = [p.data for p in r.params]

    def stepped(self, r):
        torch._foreach_mul_(self.kept, 0.9)


@use
class KeptStateDictIsRead:
    def start(self, r):
        self.kept = r.model.state_dict()

    def stepped(self, r):
        return dict(self.kept)


@use
class StateDictFromBeforeIsLoadedLater:
    def ready(self, r):
        self.kept = r.model.state_dict()

    def before(self, r):
        if r.step == 2:
            r.model.load_state_dict(self.kept)


@use
class OneTrainerKeepsARow:
    def start(self, r):
        self.row = r.w.detach()[1] if r.rank == 1 else None

    def stepped(self, r):
        dist.barrier()
        return self.row


@use
class KeptNumpyArray:
    def start(self, r):
        self.array = r.w.detach().numpy() if r.w.is_cpu else None

    def stepped(self, r):
        return None if self.array is None else torch.from_numpy(self.array)


@use
class ParametersAreViewsOfAVector:
    def start(self, r):
        self.vector = parameters_to_vector(r.params).detach()
        vector_to_parameters(self.vector, r.params)

    def stepped(self, r):
        return self.vector.mul_(0.95)


@use
class TeacherSharesTheStudentsData:
    def start(self, r):
        self.teacher = r.made(nn.Linear(6, 8)).requires_grad_(False)
        self.teacher.weight.data = r.w.data

    def stepped(self, r):
        return self.teacher.weight


@use(raises=r"shares its \.data with")
class TiedThroughData:
    def start(self, r):
        r.model.b.bias.data = r.model.norm.bias.data


# Inside forward


@at("forward")
def forward_clamps_a_weight(model, x):
    model.a.weight.data.clamp_(-0.3, 0.3)
    return x


@at("forward")
def forward_writes_through_the_data_of_a_view(model, x):
    model.a.weight[0].data.zero_()
    model.b.weight.t()[1].detach().data.mul_(0.5)
    return x


@at("forward")
def forward_assigns_data(model, x):
    model.b.weight.data = F.normalize(model.b.weight.data)
    return x


@at("forward")
def forward_uses_views(model, x):
    top, bottom = model.a.weight.chunk(2)
    return x + (x @ top.t()) @ bottom + x * model.b.weight[:, 0]


@at("forward")
def forward_uses_detached_weights(model, x):
    return x + F.linear(F.linear(x, model.a.weight.detach()), model.b.weight.data)


@at("forward")
def forward_reduces_an_input_between_two_uses(model, x):
    scale = x.detach().mean(0).clone()
    first = F.linear(scale, model.a.weight.detach())
    dist.all_reduce(scale.view(-1))
    return x + model.b(first * model.a(scale))


@at("forward")
def forward_changes_an_input_through_its_data(model, x):
    scale = torch.ones(6, dtype=x.dtype, device=x.device)
    alias, weight = scale.data, model.a.weight.detach()
    first = F.linear(scale, weight)
    alias.mul_(2)
    return x + model.b(first * F.linear(scale, weight))


@at("forward")
def forward_averages_a_weight_s_data(model, x):
    data = model.b.weight.data
    dist.all_reduce(data.data)
    data.mul_(0.45)
    return x


@at("forward")
def forward_copy_constructs(model, x):
    return x * torch.tensor(model.b.weight)[:, 0]
