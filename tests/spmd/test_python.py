"""What a model's Python does still takes effect, or is refused with a reason."""

import dataclasses
import functools
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from nbdist import WorkerError, spmd
from tests.spmd.harness import COLUMNS, ROWS, Pair, close, randn

PINS = {"fc1.weight": ROWS}
SETTINGS = {"gain": 1.0}
KEPT = {}


class Net(nn.Module):
    """``body(self, x)`` is the forward pass."""

    def __init__(self, body=None):
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(4, 5), nn.Linear(5, 4), nn.Linear(4, 4)
        self.body, self.temperature, self.calls = body or Net.block, 1.0, 0
        self.register_buffer("total", torch.zeros(4))

    def block(self, x):
        self.calls += 1
        return self.fc2(self.fc1(x).tanh() / self.temperature) * SETTINGS["gain"]

    def forward(self, x):
        return self.body(self, x)


def loss(call, number):
    return F.mse_loss(call(randn(number, 3, 4)), randn(number + 100, 3, 4))


def pair(body=None, place=PINS, loss=loss, **options):
    return Pair(lambda: Net(body), place, loss, ddp=False, **options)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Sign(torch.autograd.Function):
    forward = staticmethod(lambda ctx, weight: weight.sign())
    backward = staticmethod(lambda ctx, grad: grad)


class Scale(torch.autograd.Function):
    """Written the newer way, with a default argument and a weight that it saves."""

    @staticmethod
    def forward(x, weight, gain=2.0):
        return x * weight * gain

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], inputs[1] * inputs[2])

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, -(grad * x).sum(0), None


class Inherited(Reverse):
    @classmethod
    def apply(cls, x):
        return super().apply(x * 2)


reverse, sign, scale = Reverse.apply, Sign.apply, Scale.apply


def branching(self, x):
    h = self.fc1(x)
    if h.sum() > 0:
        return self.fc3(self.fc2(h.relu()))
    return self.fc2(h.sigmoid())


def lopsided(self, x):
    """The trainers need different numbers of rounds, and one never touches a parameter."""
    if dist.get_rank() == 0:
        return self.block(x) if self.calls % 2 else self.fc3(x) + self.block(x).sum().item()
    for _ in range(3):
        x = self.block(x)
        x = x * float(x.detach().abs().mean())
    return x


def aliasing(self, x):
    h = self.fc1(x)
    first = h[:, :2]
    first.mul_(2)
    h[:, 4] = 0
    scale = torch.ones(4, dtype=x.dtype)
    y = self.fc2(h) + scale
    scale.add_(1)
    return y * scale + first.sum()


def keeping_totals(self, x):
    y = self.block(x)
    with torch.no_grad():
        self.total += y.mean(0) * 0 + 1
    return y + self.total


def hooking(self, x):
    h = self.fc1(x)
    h.register_hook(lambda grad: grad * (2 + dist.get_rank()))
    return self.fc2(h)


def hooking_late(self, x):
    h = self.fc1(x)[None]
    other = self.fc3(x)
    y = self.fc2(h.tanh())[0] + other
    h.register_hook(lambda grad: grad * (2 + dist.get_rank()))
    return y * h.sum()


def layer_drop(self, x):
    draws = random.Random(self.calls + dist.get_rank())
    for _ in range(3):
        x = self.block(x) if draws.random() < 0.6 else self.fc3(x)
    return self.block(x)


def changing_weights(self, x):
    before = self.fc1(x).detach()
    self.fc1.weight.data.mul_(0.9)
    with torch.no_grad():
        self.fc1.bias.add_(0.1)
    return self.fc2(self.fc1(x) + before)


def scripted(self, x):
    return self.fc2(script_function()(self.fc1(x), self.fc1.bias))


@functools.cache
def script_function():
    source = "def f(x, b):\n    return x.tanh() * b\n"
    return torch.jit.CompilationUnit(source).f


BODIES = {
    "changing weights": (changing_weights, None),
    "script function": (scripted, [("", "ScriptFunction")]),
    "custom Function": (lambda s, x: s.fc2(reverse(s.fc1(x))), [("", "Reverse")]),
    "Function of a weight": (
        lambda s, x: s.fc2(F.linear(x, Sign.apply(s.fc1.weight))),
        [("", "Sign")],
    ),
    "bound Function of a weight": (
        lambda s, x: s.fc2(F.linear(x, sign(s.fc1.weight))),
        [("", "Sign")],
    ),
    "bound Function on one trainer": (
        lambda s, x: s.fc2(F.linear(x, sign(s.fc1.weight)) if dist.get_rank() else s.fc1(x)),
        [("", "Sign")],
    ),
    "setup_context": (lambda s, x: s.fc2(Scale.apply(s.fc1(x), s.fc1.bias)), [("", "Scale")]),
    "bound setup_context": (lambda s, x: s.fc2(scale(s.fc1(x), s.fc1.bias)), [("", "Scale")]),
    "overridden apply": (lambda s, x: s.fc2(Inherited.apply(s.fc1(x))), [("", "Inherited")]),
    "Function of the input": (lambda s, x: s.block(reverse(x)), []),
    "unknown op": (lambda s, x: s.fc2(torch.fft.fft(s.fc1(x)).real), [("", "fft_fft")]),
    "unknown op on a weight": (
        lambda s, x: s.block(x) * torch.linalg.svdvals(s.fc1.weight)[0],
        [("", "linalg_svdvals")],
    ),
    "branch": (branching, [("", "__bool__")]),
    "lopsided": (lopsided, None),
    "aliasing": (aliasing, [("", "mul_")]),
    "buffer": (keeping_totals, None),
    "tensor hook": (hooking, [("", "register_hook")]),
    "late tensor hook": (hooking_late, [("", "register_hook")]),
    "layer drop": (layer_drop, []),
    "no_grad": (lambda s, x: s.block(x) * torch.no_grad()(s.block)(x + 1), []),
    "own noise": (lambda s, x: s.fc2(s.fc1(x) + torch.ones_like(s.fc1(x)).cumsum(0)), []),
}


def train_body(name):
    return pair(BODIES[name][0]).train(4).fallbacks()


@pytest.mark.parametrize("name", BODIES)
def test_matches_plain_pytorch_and_reports_fallbacks(cluster, name):
    fallbacks = cluster.call(train_body, name)["trainer1"]
    assert BODIES[name][1] in (None, fallbacks)


def change_attributes():
    both = pair().train(1)
    both.model.temperature = both.twin.temperature = 2.0 + dist.get_rank()
    both.train(1)
    SETTINGS["gain"] = 3.0
    both.train(1)
    SETTINGS["gain"] = 1.0
    both.model.fc2.requires_grad_(False), both.twin.fc2.requires_grad_(False)
    both.train(1)
    return both.model.calls, both.fallbacks()


def test_attributes_and_globals_take_effect(cluster):
    assert cluster.call(change_attributes)["trainer0"] == (4, [])


def add_hooks():
    both, seen = pair(), ([], [])
    for model, log in zip((both.model, both.twin), seen, strict=True):
        model.fc1.register_forward_hook(lambda module, args, out, log=log: log.append(out.detach()))
        model.register_forward_pre_hook(lambda module, args: (args[0] * 2,))
    both.train(1)
    assert not both.fallbacks()
    for model, log in zip((both.model, both.twin), seen, strict=True):
        model.fc2.register_forward_hook(lambda module, args, out: out + 1)
        model.fc2.register_full_backward_hook(lambda m, into, out, log=log: log.append(into[0]))
        model.fc1.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    both.train(2)
    close(*seen)
    return len(seen[0]), {type(tensor) for tensor in seen[0]}


def test_hooks_see_their_own_rows(cluster):
    assert cluster.call(add_hooks)["trainer0"] == (5, {torch.Tensor})


def recompute(reentrant):
    def body(self, x):
        return self.fc3(checkpoint(self.block, self.fc3(x), use_reentrant=reentrant))

    both = pair(body).train(2)
    return both.model.calls, both.twin.calls, both.fallbacks(), both.specs()["fc2.weight"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_and_stays_split(cluster, reentrant):
    assert cluster.call(recompute, reentrant)["trainer0"] == (4, 4, [], COLUMNS)


def recompute_composably():
    from torch.distributed._composable import checkpoint as composable

    def make():
        return nn.Sequential(nn.Linear(4, 4), composable(Net()), nn.Linear(4, 4))

    both = Pair(make, {"1.fc1.weight": ROWS}, loss, ddp=False).train(2)
    return both.model[1].calls, both.fallbacks(), both.specs()["1.fc2.weight"]


def test_composable_checkpointing_recomputes_and_stays_split(cluster):
    assert cluster.call(recompute_composably)["trainer0"] == (4, [], COLUMNS)


@dataclasses.dataclass
class Heads:
    first: torch.Tensor
    second: torch.Tensor
    third: torch.Tensor


def use_different_outputs():
    def body(self, x):
        y = self.block(x)
        return Heads(y * 2, y.sin(), self.fc3(x))

    def loss(call, number):
        heads = call(randn(number, 3, 4))
        return (heads.second if dist.get_rank() else heads.first).square().mean()

    pair(body, loss=loss).train(2)


def test_losses_may_use_different_outputs(cluster):
    cluster.call(use_different_outputs)


def differentiate_inputs():
    both, grads = pair(), []
    for model in (both.model, both.twin):
        x = randn(0, 2 + dist.get_rank(), 4).requires_grad_()
        grads.append(torch.autograd.grad(model(x).square().sum(), x))
    close(*grads)


def test_inputs_get_their_gradients(cluster):
    cluster.call(differentiate_inputs)


def train_with_an_empty_batch():
    pair(loss=lambda call, n: call(randn(n, 2 * dist.get_rank(), 4)).square().sum()).train(2)


def test_a_trainer_may_have_no_rows(cluster):
    cluster.call(train_with_an_empty_batch)


def change_lengths():
    both = pair(loss=lambda call, n: call(randn(n, 2, 3 + n % 3, 4)).square().mean()).train(1)
    completion = both.completion
    both.train(8)
    return both.completion is completion, both.executor.lowered


def test_a_length_is_lowered_once_and_never_traced_again(cluster):
    assert cluster.call(change_lengths)["trainer0"] == (True, 3)


def count_exchanges():
    def loss(call, number):
        return call(randn(number, 2 + number % 2 + dist.get_rank(), 4)).square().mean()

    both = pair(loss=loss).train(1)
    share, calls = both.executor.share, []
    both.executor.share = lambda ranks, data, what: calls.append(data) or share(ranks, data, what)
    both.train(3)
    return [len(message) > 200 for message in calls]


def test_ragged_batches_take_one_exchange_a_pass_and_send_each_graph_once(cluster):
    # Trainer0's second shape is trainer1's first, which the group knows by then.
    assert cluster.call(count_exchanges) == {
        "trainer0": [False] * 6,
        "trainer1": [True] + [False] * 5,
    }


def cast():
    both = pair(dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (model(randn(0, 3, 4).float()) for model in (both.model, both.twin))
    ours.sum().backward()
    assert ours.dtype == torch.bfloat16
    close(ours, theirs, 0.02)


def test_autocast(cluster):
    cluster.call(cast)


def drop(mesh, checkpointed):
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc1, self.fc2 = nn.Linear(4, 64), nn.Linear(64, 64)

        def block(self, x):
            hidden = F.dropout(self.fc1(x))
            return hidden, F.dropout(self.fc2(hidden))

        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=False) if checkpointed else self.block(x)

    both, masks = Pair(Noisy, PINS, None, mesh, ddp=False), []
    x = torch.ones(2, 4, dtype=torch.float64)
    both.model(x)
    both.executor.check = True  # replicas must draw the same masks
    for _ in range(2):
        hidden, out = both.model(x)
        masks.append((hidden != 0, out != 0))
    out.square().sum().backward()
    both.optimizers[0].step()

    twin = both.twin  # the same masks, applied by hand, must give the same step
    expected = twin.fc2(twin.fc1(x) * masks[1][0] * 2) * masks[1][1] * 2
    close(out, expected)
    expected.square().sum().backward()
    both.average()
    both.optimizers[1].step()
    close(both.job.state_dict(), twin.state_dict())
    return torch.stack([mask for step in masks for mask in step])


@pytest.mark.parametrize("checkpointed", [False, True])
def test_dropout_masks_are_independent(clusters, checkpointed):
    masks = clusters(4, 3).call(drop, {"dp": 2, "tp": 2}, checkpointed)
    halves = torch.stack(list(masks.values())).view(-1, 32)  # every trainer, step, row and shard
    assert len(halves.unique(dim=0)) == len(halves) == 64
    assert 0.45 < halves.float().mean() < 0.55


def run_vmap(marked):
    class Activation(nn.Module):
        def forward(self, x):
            return torch.vmap(torch.tanh)(x)

    def build():
        activation = spmd.eager(Activation()) if marked else Activation()
        return nn.Sequential(nn.Linear(4, 5), activation, nn.Linear(5, 4))

    return Pair(build, {"0.weight": ROWS}, loss, ddp=False).train(2).fallbacks()


@pytest.mark.parametrize("marked", [False, True])
def test_a_module_that_cannot_be_followed_gets_real_tensors(cluster, marked):
    assert cluster.call(run_vmap, marked)["trainer0"] == ([] if marked else [("1", "forward")])


def split_the_sequence():
    def build():
        mlp = nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 4))
        return nn.Sequential(nn.LayerNorm(4), mlp, nn.LayerNorm(4))

    place = {"1.0.weight": ROWS} | dict.fromkeys(["0:output", "2:input"], (None, "tp", None))
    both = Pair(build, place, lambda call, n: call(randn(n, 2, 5, 4)).sin().mean()).train(2)
    return [one.op for one in both.completion.collectives(0)].count("reduce_scatter")


def test_sequence_parallelism(cluster):
    assert cluster.call(split_the_sequence)["trainer0"] == 2


def misuse(kind):
    def body(self, x):
        self.kept = self.fc1(x)
        return self.fc2(self.kept)

    model, x = pair(body).model, randn(0, 3, 4).requires_grad_()
    out = model(x).sum()
    if kind == "retain_grad":
        model.kept.retain_grad()
    if kind == "order":
        other = model(x + 1).sum()
        out = other if dist.get_rank() else out
    torch.autograd.grad(out, x, create_graph=kind == "create_graph")


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("create_graph", "create_graph=True is not supported"),
        ("retain_grad", "fc1:linear was given a gradient hook or retain_grad"),
        ("order", "out of step"),
    ],
)
def test_what_would_be_wrong_is_refused(cluster, kind, message):
    with pytest.raises(WorkerError, match=message):
        cluster.call(misuse, kind)


def fail_then_train(fail):
    if fail:
        KEPT["both"] = pair().train(1)
        KEPT["both"].model(randn(0, 3, 4 + dist.get_rank()))
    KEPT.pop("both").train(2)


def test_training_goes_on_after_one_trainers_forward_fails(cluster):
    with pytest.raises(WorkerError, match="shapes cannot be multiplied"):
        cluster.call(fail_then_train, True)
    cluster.call(fail_then_train, False)


def use_a_leftover():
    def body(self, x):
        y = self.block(x)
        if self.calls == 2:
            KEPT["leftover"] = y
            raise KeyError
        return y + KEPT.pop("leftover", 0)

    both = pair(body).train(1)
    with pytest.raises(KeyError):
        both.model(randn(0, 3, 4))
    with pytest.raises(RuntimeError, match="left from a forward pass that failed"):
        both.model(randn(0, 3, 4))


def test_a_tensor_from_a_failed_forward_is_refused(cluster):
    cluster.call(use_a_leftover)
