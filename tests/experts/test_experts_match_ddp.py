"""Experts that stay on their trainers train as under DDP, and their weights never travel."""

import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import nbdist
from nbdist import Plan, WorkerError, presets, spmd
from tests.experts import mixtures
from tests.experts.mixtures import MixtureTwins, by_expert, expert_bytes, mixture, mixture_loss
from tests.spmd import zoo
from tests.spmd.harness import close, randn
from tests.support.cases import mostly_slow


def train_mixtral(form, mesh=None, place=None):
    build = partial(mixtures.transformer, form=form)
    twins = MixtureTwins(by_expert(mesh, place), build, mixtures.text_loss).train(5)
    twins.check()
    return twins.job.model_axes.executor is not None


@pytest.mark.parametrize(
    "form", mostly_slow(["eager", "grouped_mm", "batched_mm"], lambda form: form != "batched_mm")
)
def test_mixtral(cluster, form):
    """Its loss has the balancing term, and the batches differ in rows, length and padding."""
    dtype = torch.float32 if form == "grouped_mm" else torch.float64  # it has no float64

    def run():
        build = partial(mixtures.transformer, form=form)
        twins = MixtureTwins(None, build, mixtures.text_loss, dtype=dtype, optimize=sgd).train(5)
        twins.check()
        return twins.job.model_axes.executor

    cluster.reset_traffic()
    assert set(cluster.call(run).values()) == {None}  # no tape joins the trainers' rows
    assert expert_bytes(cluster) == 0
    assert cluster.traffic().total(tensor="*.experts:tokens") > 0


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.5, momentum=0.9, weight_decay=0.01)


EXPERTS, HEADS = "*.experts.*", "*.q_proj.weight"
ON_FOUR = {
    "ep=4": ({"ep": 4}, {EXPERTS: ("ep", None, None)}),
    "dp=2, ep=2": ({"dp": 2, "ep": 2}, {"*.down_proj": ("ep", None, None)}),
    "ZeRO-3 too": ({"dp": 2, "ep": 2}, {"*": ("dp", None), EXPERTS: ("ep", "dp", None)}),
    "ep=2, tp=2": ({"ep": 2, "tp": 2}, {EXPERTS: ("ep", None, None), HEADS: ("tp", None)}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_FOUR)
def test_mixtral_on_four_trainers(clusters, name):
    cluster = clusters(4, 3)
    cluster.reset_traffic()
    taped = cluster.call(train_mixtral, "eager", *ON_FOUR[name])
    assert set(taped.values()) == {"tp" in name}
    assert (expert_bytes(cluster) > 0) == ("ZeRO" in name)


FAMILIES = {
    "GptOss": {"sliding_window": 8},
    "Qwen3Moe": {"num_experts": 4, "moe_intermediate_size": 8},
    "JetMoe": {"kv_channels": 4},
    "Llama4Text": {"intermediate_size_mlp": 8, "num_experts_per_tok": 1},
    "Dbrx": {
        "d_model": 16,
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"hidden_size": 16, "ffn_hidden_size": 8, "moe_num_experts": 3},
    },
}


def train_family(name):
    build = partial(mixtures.transformer, name, **FAMILIES[name])
    plan = presets.expert_parallel(build())
    twins = MixtureTwins(plan, build, mixtures.text_loss, optimize=sgd)
    twins.tolerance = 1e-6  # some route in float32
    twins.train(2).check()
    return len(twins.job.tokens_per_expert)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_other_families_of_transformers(cluster, name):
    cluster.reset_traffic()
    assert cluster.call(train_family, name)["trainer0"] == (8 if name == "JetMoe" else 2)
    assert cluster.traffic().total(kind="parameter", phase=["forward", "backward"]) == 0


def train_own_modules():
    for form in mixtures.Routed, mixtures.Sorted, mixtures.Batched:
        # In the second, one expert gets no tokens, and in the third one trainer gets none.
        for count, shunned in (3, ()), (4, (1,)), (4, (2, 3)):
            twins = MixtureTwins(build=partial(mixture, form=form, count=count, shunned=shunned))
            twins.train().check()
            loads = twins.job.tokens_per_expert["1.experts"]
            if form is not mixtures.Batched:
                assert sum(loads) == 2 * (5 + 8)
                assert not any(loads[one] for one in shunned)


def test_declared_modules_with_uneven_routing(cluster):
    cluster.call(train_own_modules)


def train_too_few():
    MixtureTwins(by_expert({"ep": 4}), partial(mixture, count=3)).train().check()


@pytest.mark.slow
def test_a_trainer_that_holds_no_expert(clusters):
    clusters(4, 3).call(train_too_few)


def accumulate(side, number):
    for part in range(3):
        with side.no_sync() if part == 0 else nullcontext():
            loss = mixture_loss(side.call, 3 * number + part)
            loss.backward()
    side.optimizer.step()
    side.optimizer.zero_grad(set_to_none=number % 2 == 0)
    return (loss,)


def frozen(*patterns):
    model = mixture()
    for name, param in model.named_parameters():
        param.requires_grad_(not name.startswith(patterns))
    return model


def train_loops():
    twins = MixtureTwins().train(3, accumulate)
    for side in twins.ours, twins.reference:
        with torch.no_grad():
            side.model[1].experts.up.mul_(0.5)
    twins.train(1).check()
    with torch.inference_mode():
        twins.both(lambda side: side.model(randn(0, 3 * dist.get_rank(), 4)))
    for recompute in ["1"], ["*.experts"]:
        MixtureTwins(by_expert(recompute=recompute)).train().check()
    for patterns in ("1.experts", "2.experts.up"), ("0", "1.router"), ("0", "1"):
        MixtureTwins(build=partial(frozen, *patterns)).train().check()


@pytest.mark.slow
def test_loops_recomputation_and_frozen_layers(cluster):
    cluster.call(train_loops)


def edit_and_reload(folder):
    twins = MixtureTwins(Plan()).train(1)
    plans = (
        by_expert(),
        presets.zero3(twins.ours.model),
        by_expert(place={"1.*.up": ("ep", None, None), "0.*": "ps"}),
    )
    for plan in plans:
        twins.job.apply(plan)
        twins.train(2).check()
    assert twins.job.placements["1.experts.down"] == ("ep", None, None)
    twins.job.save(folder)
    twins.job.apply(Plan())
    twins.job.load(folder)
    twins.train(1).job.save(folder)
    twins.job.apply(by_expert())
    twins.job.load(folder)
    twins.train(1).check()
    twins.job.close()
    twins.both(lambda side: side.model(randn(0, 3, 4)))
    assert twins.ours.model[1].experts.up.shape[0] == twins.ours.model[1].experts.num_experts == 4


def test_live_edits_and_checkpoints(cluster, tmp_path):
    cluster.call(edit_and_reload, str(tmp_path / "saved"))


def train_in_bfloat16():
    """The reference is plain PyTorch on a cast copy, with gradients averaged in float32."""
    plan = by_expert(param_dtype="bfloat16", reduce_dtype="float32")
    twins = MixtureTwins(plan, partial(mixture, form=mixtures.Batched), dtype=torch.float32)
    cast, x = twins.reference.model.bfloat16(), randn(0, 6, 4).float()
    twins.ours.model(x).float().square().mean().backward()
    grads = torch.autograd.grad(cast(x.bfloat16()).float().square().mean(), list(cast.parameters()))
    for param, grad in zip(twins.ours.model.parameters(), grads, strict=True):
        dist.all_reduce(mean := grad.float() / 2)
        assert param.grad.dtype == torch.float32
        close(param.grad.clone(), mean, 0.03 * float(mean.abs().max()))


def test_precision(cluster):
    cluster.reset_traffic()
    cluster.call(train_in_bfloat16)
    sent = cluster.traffic().total(tensor="1.experts:tokens", phase="forward")
    assert sent == 2 * 6 * 2 * mixtures.WIDTH * 2  # trainers, rows, experts elsewhere, 2 bytes


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_recovery_from_an_error_between_the_transfers(cluster, where):
    cluster.run(f"""
from tests.experts import mixtures
twins = mixtures.MixtureTwins().train(1)
expert = mixtures.Routed.expert
def fail(*args):
    raise ValueError("in an expert")
def failing(self, number, rows, where={where!r}):
    result = expert(self, number, rows)
    return fail() if where == "forward" else result.register_hook(fail) and result
""")
    with pytest.raises(WorkerError, match="in an expert"):
        cluster.run("""
mixtures.Routed.expert = failing if rank == 1 else expert
try:
    twins.step(twins.ours, 9)
finally:
    mixtures.Routed.expert = expert
""")
    cluster.run("twins.train(2).check()")


def gather_where_tokens_cant_travel():
    twins = MixtureTwins().train(1)
    with torch.no_grad():
        if dist.get_rank() == 0:
            twins.both(lambda side: side.model(randn(0, 3, 4)))
    twins.train(1)
    with pytest.raises(RuntimeError, match=r"gradient of 1\.experts\.up alone"):
        torch.autograd.grad(mixture_loss(twins.ours.model, 0), twins.ours.model[1].experts.up)
    for side in twins.ours, twins.reference:
        side.model[1].experts.up.register_hook(lambda grad: grad * 2)
    with pytest.warns(spmd.FallbackWarning, match=r"1\.experts\.up has a gradient hook"):
        twins.both(lambda side: twins.step(side, 7))
    twins.check()


def test_one_trainer_alone_and_gradient_hooks(cluster):
    cluster.call(gather_where_tokens_cant_travel)


def train_uneven():
    twins = MixtureTwins(by_expert(recompute="2"))
    for side, joined in (twins.ours, twins.job.join), (twins.reference, twins.reference.call.join):
        with joined(), warnings.catch_warnings(action="error", category=spmd.FallbackWarning):
            for number in range(1 + 2 * dist.get_rank()):
                twins.step(side, number)
    close(twins.job.state_dict(), twins.reference.model.state_dict())


@pytest.mark.slow
def test_join(cluster):
    cluster.call(train_uneven)


def train_compiled():
    twins = MixtureTwins()
    twins.ours.model.compile(backend="eager")
    with pytest.warns(spmd.CompileWarning, match="all-to-all"):
        twins.train(2)


@pytest.mark.slow
def test_a_compiled_model(cluster):
    cluster.reset_traffic()
    cluster.call(train_compiled)
    assert expert_bytes(cluster) == 0


def route_out_of_range():
    model = MixtureTwins().ours.model
    x = randn(0, 3, mixtures.WIDTH)
    index = torch.tensor([[0, 4], [4, 4], [3, 1]], device=x.device)
    with torch.no_grad():
        ours = model[1].experts(x, index, x[:, :2])
        close(ours, mixtures.Routed.forward(model[1].experts, x, index, x[:, :2]))
        with pytest.raises(IndexError, match=r"1\.experts has 4 experts"):
            model[1].experts(x, index - 1, x[:, :2])


def test_an_index_of_no_expert(cluster):
    cluster.call(route_out_of_range)


def test_refusals():
    with pytest.raises(ValueError, match="no attribute num_experts"):
        spmd.experts(nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"weight has shape \[3, 2\], not the 2 experts"):
        spmd.experts(nn.Linear(2, 3), count="in_features")
    with pytest.raises(ValueError, match="buffer running_mean"):
        spmd.experts(nn.BatchNorm1d(2), count="num_features")
    with pytest.raises(nbdist.PlanError, match=r"spmd\.experts"):
        presets.expert_parallel(zoo.mlp())
    with pytest.raises(nbdist.PlanError, match="has only 4 experts"):
        presets.expert_parallel(mixture(), ep=8)
    staged = by_expert({"pp": 2, "ep": 2}, stages=["2"])
    with pytest.raises(nbdist.PlanError, match="in a plan with stages"):
        nbdist.explain(mixture(), staged, (torch.zeros(2, 4),))


def train_unsplit(plan):
    build = partial(mixtures.transformer, form="grouped_mm")
    twins = MixtureTwins(plan, build, mixtures.text_loss, dtype=torch.float32, optimize=sgd)
    with pytest.warns(spmd.FallbackWarning, match="experts"):
        twins.both(lambda side: twins.step(side, 0))
    twins.check()


@pytest.mark.slow
@pytest.mark.parametrize(
    "plan",
    [Plan({"tp": 2}, place={HEADS: ("tp", None)}), Plan({"pp": 2}, stages=["model.layers.1"])],
)
def test_grouped_experts_that_no_pin_splits(cluster, plan):
    cluster.call(train_unsplit, plan)
