"""`param_dtype` and `reduce_dtype` mean what they do in FSDP2, under every placement."""

import copy
import pickle
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import nbdist
from nbdist import Plan
from nbdist.cluster.export import plans
from nbdist.sharding import precision
from tests.job.plans import ZERO
from tests.planner.zoo import bucket_limit
from tests.support.cases import mostly_slow

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ZERO3 = {"*": ("dp",), "*weight": ("dp", None), "*norm.weight": ("dp",)}
PLACEMENTS = {
    "sharded": Plan(place=ZERO3),
    "replicated": Plan(),
    "served": Plan(place={"*": "ps"}),
    "remote": Plan(run={"blocks.1": "ps0"}, place={"embed.weight": (None, "dp")}),
    "split": Plan(mesh={"tp": 2}, place={"*up.weight": ("tp", None)}),
}


def every_placement(*quick):
    return pytest.mark.parametrize("name", mostly_slow(PLACEMENTS, quick.__contains__))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 14), nn.Linear(14, 8)

    def forward(self, x):
        wide = self.norm(x).float()
        return x + self.down(F.gelu(self.up(wide.to(self.up.weight.dtype))))


class Model(nn.Module):
    """It takes integers and floats, asks for its weights' dtype, and has a frozen layer."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.frozen = nn.Linear(3, 8).requires_grad_(False)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(8, 11)
        self.checkpointed = False

    def forward(self, ids, extra):
        x = self.embed(ids) + self.frozen(extra["features"])
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return self.head(x)


def build(kind=Model):
    torch.manual_seed(0)
    return kind().to(nbdist.comm.world().device)


def loss_of(model, number=0):
    generator = torch.Generator().manual_seed(10 * number + dist.get_rank())
    ids, features = (
        torch.randint(11, (6,), generator=generator),
        torch.randn(6, 3, generator=generator),
    )
    device = nbdist.comm.world().device
    logits = model(ids.to(device), extra={"features": features.to(device)})
    return F.cross_entropy(logits.float(), ids.to(device)), logits.dtype


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def distributed(plan, kind=Model, **options):
    model = build(kind)
    return nbdist.distribute(model, sgd(model), plan.replace(**options))


def fsdp2(param_dtype=None, reduce_dtype=None, weights=None):
    model = build()
    if weights is not None:
        model.load_state_dict(weights)
    mesh = init_device_mesh(nbdist.comm.world().device.type, (dist.get_world_size(),))
    return fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype, reduce_dtype))


def gradients(model, number=0):
    model.zero_grad()
    loss, dtype = loss_of(model, number)
    loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    whole = {
        n: g.full_tensor() if hasattr(g, "placements") else g.clone() for n, g in grads.items()
    }
    return loss.detach(), dtype, whole


def distance(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert all(ours[name].dtype == theirs[name].dtype for name in ours)
    return max(
        float((ours[n] - theirs[n].to(ours[n].device)).norm() / (theirs[n].norm() + 1e-30))
        for n in ours
    )


def assert_like_fsdp2(name, ours, theirs):
    """Servers sum in the stored dtype, with one rounding less. A model axis has its own order."""
    assert ours[1] == theirs[1]
    if name != "split":
        assert ours[0] == theirs[0]
    allowed = {"sharded": 0, "replicated": 0, "split": 2**-5}.get(name, 2**-7)
    assert distance(ours[2], theirs[2]) <= allowed


@every_placement(*PLACEMENTS)
def test_gradients_are_fsdp2_s_as_the_policy_is_edited_live(cluster, name):
    def run():
        with bucket_limit(300):
            job = distributed(PLACEMENTS[name])
            for policy in (BF16, None), (BF16, FP32), (None, BF16), (FP16, None), (None, None):
                job.apply(job.plan.replace(param_dtype=policy[0], reduce_dtype=policy[1]))
                for number in range(2):
                    job.model.checkpointed = bool(number) and name != "remote"
                    reference = fsdp2(*policy, job.state_dict())
                    ours = gradients(job.model, number)
                    assert ours[1] == (policy[0] or FP32)
                    assert_like_fsdp2(name, ours, gradients(reference, number))
                    job.optimizer.step()
            states = job.optimizer.state_dict()["state"].values()
            held = [*job.state_dict().values(), *(s["momentum_buffer"] for s in states)]
            return {str(tensor.dtype) for tensor in held}

    assert cluster.call(run)["trainer0"] == {"torch.float32"}


@every_placement("sharded")
def test_half_precision_halves_the_bytes(cluster, name):
    def run(options):
        with bucket_limit(300):
            job = distributed(PLACEMENTS[name], **options)
            for number in range(3):
                job.optimizer.zero_grad()
                loss_of(job.model, number)[0].backward()
                job.optimizer.step()

    def measured(**options):
        cluster.reset_traffic()
        cluster.call(run, options)
        step = cluster.traffic().select(step=1)
        return [step.total(kind=kind) for kind in ("parameter", "gradient")]

    parameters, grads = measured()
    assert bool(parameters) == (name not in ("replicated", "split")) and (grads or name == "split")
    assert measured(param_dtype=BF16) == [parameters / 2, grads / 2]
    assert measured(reduce_dtype=BF16) == [parameters, grads / 2]
    assert measured(param_dtype=BF16, reduce_dtype=FP32) == [parameters / 2, grads]


@every_placement("served")
def test_float16_with_a_grad_scaler_skips_the_steps_that_fsdp2_does(cluster, name):
    def train(model, optimizer):
        device = nbdist.comm.world().device.type
        scaler, scales = torch.amp.GradScaler(device, 2.0**22, backoff_factor=2**-5), []
        for number in range(5):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, number)[0]).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales

    def run():
        job, reference = distributed(PLACEMENTS[name], param_dtype=FP16), fsdp2(FP16)
        scales = train(job.model, job.optimizer)
        assert scales == train(reference, sgd(reference))
        assert scales[0] < 2.0**22 and scales[-1] == scales[-3]
        theirs = {key: value.full_tensor() for key, value in reference.state_dict().items()}
        assert distance(job.state_dict(), theirs) < 0.02
        assert distance(build().state_dict(), theirs) > 0.2

    cluster.call(run)


class CastsOf(TorchDispatchMode):
    """Counts the float32 elements that are cast to bfloat16."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten._to_copy.default:
            self.count([result], [args[0]])
        elif func is torch.ops.aten._foreach_copy_.default:
            self.count(*args[:2])
        return result

    def count(self, results, sources):
        pairs = zip(results, sources, strict=True)
        self.elements += sum(a.numel() for a, b in pairs if (a.dtype, b.dtype) == (BF16, FP32))


@pytest.mark.parametrize("name", ["replicated", "sharded", "served", "split", "geo"])
def test_frozen_weights_are_cast_once_and_again_when_they_change(cluster, name):
    def run():
        device = nbdist.comm.world().device
        plan = PLACEMENTS.get(name) or Plan(place={"*": "ps"}, ps_mode="geo")

        class Frozen(nn.Module):
            def __init__(self):
                super().__init__()
                self.up = nn.Linear(4, 6).requires_grad_(False)

            def forward(self, x):
                return self.up(x)

        place = {key: pin for key, pin in plan.place.items() if "norm" not in key}
        job = distributed(plan, Frozen, param_dtype=BF16, place=place)
        model, x = job.model, torch.ones(2, 4, dtype=BF16, device=device)
        model(x)
        job.optimizer.step()
        with CastsOf() as casts:
            first = model(x)
        assert casts.elements == 0
        with torch.no_grad():
            model.up.weight.mul_(2)
        model.up.bias.data.mul_(2)
        assert torch.equal(model(x), 2 * first)
        model.requires_grad_(True)
        model(x).sum().backward()
        job.optimizer.step()
        model.requires_grad_(False)
        weights = {key: value.to(device, BF16) for key, value in job.state_dict().items()}
        assert torch.equal(model(x), F.linear(x, weights["up.weight"], weights["up.bias"]))
        assert not torch.equal(model(x), 2 * first)

    cluster.call(run)


@every_placement("replicated", "sharded")
def test_outside_a_pass_weights_are_as_stored(cluster, name, tmp_path):
    def run():
        job, plain = distributed(PLACEMENTS[name], param_dtype=BF16), build()
        model, seen = job.model, []
        model.head.bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.dtype))
        loss = loss_of(model)[0]
        penalty = model.embed.weight.square().sum()
        assert torch.equal(penalty, plain.embed.weight.square().sum())
        (loss + penalty).backward()
        assert seen == [FP32]
        for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
            assert {type(p) for p in twin.parameters()} == {nn.Parameter}
            assert distance(twin.state_dict(), plain.state_dict()) == 0
        with job.gathered():
            if dist.get_rank() == 0:
                alone, dtype = loss_of(model)
                assert dtype == BF16 and abs(alone - loss) < 0.02
        job.save(tmp_path / "saved")
        job.optimizer.step()
        assert loss_of(model)[0] != loss
        job.load(tmp_path / "saved")
        assert loss_of(model)[0] == loss
        job.close()
        assert {type(p) for p in model.parameters()} == {nn.Parameter}
        assert loss_of(model) == loss_of(plain)

    cluster.call(run)


class Awkward(nn.Module):
    """Batch norm, a sparse embedding, a custom Function, and a forward that writes a weight."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(11, 4, sparse=True)
        self.stats = nn.BatchNorm1d(4)
        self.gain = nn.Parameter(torch.tensor([0.1234567, 0.7654321, 3.0, 5.0]))

    def forward(self, ids):
        self.gain.data.clamp_(max=2)
        return Scale.apply(self.stats(self.words(ids)), self.gain)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x @ gain.diag()

    @staticmethod
    def backward(ctx, grad):
        x, gain = ctx.saved_tensors
        return grad @ gain.diag(), (grad * x).sum(0)


@pytest.mark.parametrize("place", [{}, ZERO | {"words.weight": "ps"}, {"*": "ps"}], ids=str)
def test_batch_norm_keeps_its_dtype_and_a_write_rounds_only_what_it_changes(cluster, place):
    if torch.cuda.is_available() and "words.weight" not in place:
        pytest.skip("Simulated GPUs have no sparse tensors.")

    def run():
        job, plain = distributed(Plan(place=place), Awkward, param_dtype=BF16), build(Awkward)
        wanted = plain.gain.detach().clamp(max=2).cpu()
        plain.words.bfloat16()
        plain.gain.data = plain.gain.data.bfloat16()
        ids = torch.tensor([1, 5, 5, 9], device=nbdist.comm.world().device)
        ours, theirs = job.model(ids), plain(ids)
        assert torch.equal(ours, theirs)
        for output in ours, theirs:
            output.float().pow(3).sum().backward()
        for a, b in zip(job.model.parameters(), plain.parameters(), strict=True):
            assert a.grad.dtype == FP32
            torch.testing.assert_close(
                a.grad.to_dense(), b.grad.to_dense().float(), rtol=0.02, atol=0.02
            )
        assert torch.equal(job.state_dict()["gain"], wanted)

    cluster.call(run)


def test_a_loop_that_never_calls_the_model_is_told_that_nothing_was_cast(cluster):
    def run():
        job = distributed(Plan(), param_dtype=BF16)
        x = torch.ones(2, 8, device=nbdist.comm.world().device)
        checkpoint(job.model.head, x, use_reentrant=False).sum().backward()
        with pytest.warns(UserWarning, match="only submodules were called"):
            job.optimizer.step()

    cluster.call(run)


def test_an_exported_script_has_the_options_that_were_edited_in():
    plan = Plan(place=ZERO3, param_dtype=BF16, reduce_dtype=FP32, recompute=["blocks.*"])
    assert eval(plans.source(plan), {"nbdist": nbdist}) == plan


def test_floats_are_cast_inside_containers_and_other_arguments_stay_themselves():
    @dataclass(frozen=True)
    class Batch:
        rows: torch.Tensor
        name: str

    x, ids, filled = torch.ones(2), torch.ones(2, dtype=torch.long), [1]
    batch = Batch(x, "first")
    args, kwargs = precision.cast_inputs((x, ids, filled), {"more": {"batches": [batch]}}, BF16)
    assert args[0].dtype == BF16 and args[1] is ids and args[2] is filled
    assert kwargs["more"]["batches"][0].rows is args[0] and batch.rows is x


@every_placement("sharded")
def test_a_failure_in_a_recomputation_leaves_the_weights_and_the_next_step_right(cluster, name):
    def fail():
        job = distributed(PLACEMENTS[name], param_dtype=BF16, recompute="blocks.2")
        gradients(job.model)
        job.optimizer.step()
        loss = loss_of(job.model)[0]
        if dist.get_rank() == 1:
            hook = job.model.blocks[2].up.register_forward_hook(lambda *_: (hook.remove(), 1 / 0))
        loss.backward()

    def go_on():
        job = nbdist.job.find("model")
        assert {param.dtype for param in job.model.parameters()} == {FP32}
        reference = fsdp2(BF16, weights=job.state_dict())
        assert_like_fsdp2(name, gradients(job.model), gradients(reference))

    with pytest.raises(nbdist.WorkerError, match="ZeroDivisionError"):
        cluster.call(fail)
    cluster.call(go_on)


def test_async_and_geo_modes_compute_with_the_weights_of_each_step(cluster):
    def run(mode):
        job = distributed(Plan(place={"*": "ps"}), param_dtype=BF16, ps_mode=mode, geo_steps=2)
        losses = []
        for _ in range(8):
            losses.append(gradients(job.model)[0].item())
            job.optimizer.step()
        assert len(set(losses)) == 8 and losses[-1] < losses[0]
        job.apply(job.plan.replace(ps_mode="sync"))
        reference = fsdp2(BF16, weights=job.state_dict())
        assert_like_fsdp2("served", gradients(job.model), gradients(reference))

    for mode in "async", "geo":
        cluster.call(run, mode)


def test_a_remote_module_s_write_rounds_only_what_it_changes(cluster):
    class Clamped(nn.Linear):
        def forward(self, x):
            self.weight.data.clamp_(max=0.25)
            return super().forward(x)

    def run():
        plan = Plan(run={"0": "ps0"}, param_dtype=BF16)
        job = distributed(plan, lambda: nn.Sequential(Clamped(4, 4)))
        before = job.state_dict()["0.weight"]
        job.model(torch.ones(2, 4, device=nbdist.comm.world().device)).sum().backward()
        assert before.max() > 0.26
        assert torch.equal(job.state_dict()["0.weight"], before.clamp(max=0.25))

    cluster.call(run)


def test_a_dynamic_table_trains_as_an_embedding_does_under_fsdp2(cluster):
    def run():
        model, reference = build(), fsdp2(BF16)
        rows, device = model.embed.weight.detach(), nbdist.comm.world().device
        model.embed = nbdist.DynamicEmbedding(8, device=device)
        model.embed.upsert(torch.arange(11), rows)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        nbdist.distribute(model, optimizer, Plan(param_dtype=BF16))
        assert torch.equal(model.embed(torch.arange(11, device=device)), rows)
        loss, dtype = loss_of(model)
        loss.backward()
        optimizer.step()
        theirs = gradients(reference)
        assert (loss, dtype) == theirs[:2]
        change = {"rows": rows.cpu() - model.embed.export()[1]}
        assert distance(change, {"rows": theirs[2]["embed.weight"]}) <= 2**-7

    cluster.call(run)
