"""What an ordinary loop does around a model with stages, and the options that go with them."""

import copy
import gc
import pickle
import time
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbdist
from nbdist import Plan
from tests.compile.counting import Counting, compile_warnings, compiled_twins, in_place, stack_step
from tests.job.twins import Twins, accumulating_step
from tests.pipeline.staged_zoo import Skips, pair_for, plan_for, text, tokens
from tests.spmd import zoo
from tests.spmd.harness import Pair, close, randn

PP = {"pp": 2}
NET = Plan(PP, stages=["fc1"], microbatches=4)


def test_clipping_accumulation_and_branches(cluster):
    def run():
        twins = Twins(NET)
        twins.train(3)
        twins.train(2, accumulating_step)
        twins.check()

    cluster.call(run)


def test_stages_pull_from_servers(cluster):
    place = {"blocks.2.*": "ps", "embed.weight": "ps", "blocks.0.0.bias": "trainer1"}
    cluster.call(lambda: pair_for("skips", PP, place=place).train(3) and None)


def test_shards_within_a_stage(clusters):
    def run():
        place = {"*.weight": ("dp", None)}
        pair = pair_for("skips", {"pp": 2, "dp": 2}, place=place).train(4)
        pair.job.apply(plan_for("skips", {"dp": 2, "pp": 2}, moved=True, place=place))
        pair.train(2)

    clusters(4, 3).call(run)


def test_a_stage_may_be_frozen(cluster):
    def build(frozen):
        model = zoo.mlp()
        model[frozen].requires_grad_(False)
        return model

    def run():
        for frozen in 0, 2:
            plan = Plan(PP, stages=["2"], microbatches=4)
            Pair(lambda: build(frozen), plan, zoo.mlp_loss).train(2).job.close()  # noqa: B023

    cluster.call(run)


def test_a_parameter_that_no_stage_holds_may_come_to_be_recorded(cluster):
    def run():
        pair = pair_for("skips", PP)
        hook = pair.model.blocks[2][0].bias.register_hook(lambda grad: grad)
        pair.train(1)
        assert not pair.completion.layouts["blocks.2.0.bias"].stages
        hook.remove()
        pair.train(2)

    cluster.call(run)


def bytes_of(cluster, op):
    return sum(one.bytes for one in cluster.traffic().records if one.tensor.endswith(op))


def test_logits_travel_only_if_they_are_read(cluster):
    def step(reads):
        pair = pair_for("skips", PP)
        ids = tokens(0)
        loss, logits = pair.model(ids, ids)
        assert logits.shape == (4, 3, 11) and logits.requires_grad
        loss.backward()
        if reads == dist.get_rank():
            close(pickle.loads(pickle.dumps(logits.detach())), pair.twin(ids).detach())

    for reads, expected in (None, 0), (0, 4 * 3 * 11 * 8):
        cluster.reset_traffic()
        cluster.call(step, reads)
        assert bytes_of(cluster, "embed:linear") == expected


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def test_unread_outputs_have_gradients_and_outlive_moves_cells_and_the_job(cluster):
    def loss_of(call, number):
        ids = tokens(number)
        loss, logits = call(ids, ids)
        if number == 0:
            return loss + logits.square().mean()
        if number == 1:  # a custom Function does not announce its inputs
            return Doubled.apply(logits).square().mean()
        return loss + logits[0].sum() if dist.get_rank() else loss

    def run():
        pair = Pair(Skips, plan_for("skips", PP), loss_of).train(3)
        ids = tokens(0)
        expected = pair.twin(ids).detach()
        with torch.no_grad():
            first, second = pair.model(ids, ids)[1], pair.model(ids, ids)[1]
        pair.job.apply(plan_for("skips", PP, moved=True))
        close(first, expected)
        pair.job.close()
        close(second, expected)

    cluster.call(run)
    cluster.run(
        "from tests.pipeline.staged_zoo import *\n"
        "pair = pair_for('skips', {'pp': 2})\n"
        "_, kept = pair.model(tokens(0), tokens(0))"
    )
    cluster.run("torch.testing.assert_close(kept, pair.twin(tokens(0)))", on=0)


def test_an_output_that_its_stage_has_lost_raises_and_holds_no_cell_up(cluster):
    cluster.run(
        "from tests.pipeline.staged_zoo import *\n"
        "pair = pair_for('skips', {'pp': 2})\n"
        "_, kept = pair.model(tokens(0), tokens(0))\n"
        "pair.job.model_axes.unread.clear()  # as if it had been stopped before it kept them"
    )
    with pytest.raises(nbdist.WorkerError, match="by a forward pass that failed there"):
        cluster.run("kept.sum()", on=0)
    cluster.run("pair.train(1)")


def test_a_stage_lets_go_of_outputs_that_their_owner_has_dropped(cluster):
    def run():
        pair = pair_for("skips", PP).train(4)
        return len(pair.job.model_axes.unread._held)

    assert cluster.call(run) == {"trainer0": 0, "trainer1": 0}


def test_autograd_as_usual(cluster):
    def gradients(call):
        x = randn(0, 6, 4).requires_grad_()
        first, second = call(x), checkpoint(call, x * 2, use_reentrant=False)
        loss = (first * second).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        return x.grad

    def run():
        pair = Pair(zoo.mlp, Plan(PP, stages=["2"], microbatches=6), None, ddp=False)
        close(gradients(pair.model), gradients(pair.twin))
        pair.average()
        close(*([p.grad.clone() for p in one.parameters()] for one in (pair.model, pair.twin)))

    cluster.call(run)


class Awkward(nn.Module):
    """Rows in dim 1, a value that Python reads, hooks, and a block that only some trainers run."""

    def __init__(self):
        super().__init__()
        self.first = nn.TransformerEncoderLayer(4, 2, 6, 0.0)
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.gain = nn.Parameter(torch.randn(4))

    def forward(self, x, reads, skips):
        x = self.first(x)
        if reads:
            x = x * float(x.abs().max()) * torch.diag(self.gain).sum()
        y = x if skips else checkpoint(self.blocks[0], x, use_reentrant=reads)
        z = self.blocks[2](self.blocks[1](y))
        if reads and y.requires_grad:
            y.register_hook(lambda grad: 3 * grad)
        return z * self.gain


def test_fallbacks_and_a_cut_that_is_skipped(cluster):
    def loss(call, number):
        own = number + dist.get_rank() * (number > 0)
        return call(randn(number, 3, 4, 4), own % 2 == 1, number > 1 and own % 3 == 0).sin().mean()

    def run():
        plan = Plan(PP, stages=["blocks.0"], microbatches=8)
        pair = Pair(Awkward, plan, loss, ddp=False).train(1)
        assert pair.executor.microbatches == 8
        pair.train(5)

    cluster.call(run)


class CheckpointedNorm(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.norm, self.reentrant = nn.Linear(4, 4), nn.BatchNorm1d(4), reentrant

    def forward(self, x):
        return checkpoint(self.norm, self.first(x), use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_buffer_that_a_checkpoint_would_change_twice_is_refused(cluster, reentrant):
    def run():
        model = CheckpointedNorm(reentrant).to(nbdist.comm.world().device)
        nbdist.distribute(model, None, Plan(PP, stages=["norm"]))
        model(torch.randn(4, 4, device=model.first.weight.device))

    with pytest.raises(nbdist.WorkerError, match=r"(?s)norm\.\w+ changes inside .* recompute"):
        cluster.call(run)


def saved_activations(model, *args):
    """How many results of tanh this trainer keeps for backward."""

    def held():
        tensors = (one for one in gc.get_objects() if type(one) is torch.Tensor)
        return {id(one): one for one in tensors}

    before = held()
    loss = model(*args)[0]
    nodes = [one.grad_fn for key, one in held().items() if key not in before and one.grad_fn]
    seen, total = set(), 0
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            total += node.name() == "TanhBackward0"
            nodes += [edge for edge, _ in node.next_functions]
    loss.backward()
    return total


def test_recompute_keeps_no_graph_and_does_not_drain_the_pipeline(cluster):
    def run():
        pair, ids = pair_for("skips", PP), tokens(0)
        assert saved_activations(pair.model, ids, ids) >= 8
        pair = pair_for("skips", PP, recompute=["blocks.*"]).train(3)
        rounds = pair.executor.rounds
        assert saved_activations(pair.model, ids, ids) == 0
        assert (pair.executor.rounds - rounds, pair.executor.microbatches) == (1, 8)
        pair_for("cnn", PP, recompute=["1", "5"]).train(2)

    cluster.call(run)


def test_dropout_differs_between_microbatches_and_is_recomputed_alike(cluster):
    def run():
        model = nn.Sequential(nn.Linear(64, 64), nn.Sequential(nn.Dropout(), nn.Linear(64, 64)))
        for layer in model[0], model[1][1]:
            nn.init.eye_(layer.weight), nn.init.zeros_(layer.bias)
        plan = Plan(PP, stages=["1"], microbatches=8, recompute=["1"])
        nbdist.distribute(model.to(nbdist.comm.world().device), None, plan)
        x = randn(0, 4, 64).float().fill_(1).requires_grad_()
        y = model(x)
        y.sum().backward()
        close(x.grad, y.detach())
        return [tuple(row) for row in y.tolist()]

    rows = [row for own in cluster.call(run).values() for row in own]
    assert len(set(rows)) == 8


def test_precision(cluster):
    def run():
        for autocast in False, True:
            torch.manual_seed(0)
            model = Skips().to(device := nbdist.comm.world().device)
            twin = copy.deepcopy(model).to(torch.float32 if autocast else torch.bfloat16)
            plan = plan_for("skips", PP, param_dtype=None if autocast else "bfloat16")
            nbdist.distribute(model, torch.optim.SGD(model.parameters(), 0.1), plan)
            with torch.autocast(device.type, torch.bfloat16) if autocast else nullcontext():
                ours, theirs = model(tokens(1)), twin(tokens(1))
            assert ours.dtype == theirs.dtype == torch.bfloat16
            close(ours, theirs, 0.07)
            for logits in ours, theirs:
                logits.float().square().mean().backward()
            for mine, other in zip(model.parameters(), twin.parameters(), strict=True):
                assert (mine.grad is None) == (other.grad is None)
                if other.grad is not None:
                    dist.all_reduce(expected := other.grad.float() / 2)
                    assert mine.grad.dtype == torch.float32
                    assert (mine.grad - expected).norm() < 0.03 * expected.norm()

    cluster.call(run)


@pytest.mark.slow
def test_a_compiled_model_runs_compiled_stages(cluster):
    def run():
        backend = Counting()
        with compile_warnings() as texts:
            plan = Plan(PP, stages=["blocks.2"])
            twins = compiled_twins(plan, in_place, backend=backend)
            twins.train(3, stack_step)
        twins.check()
        assert not texts
        return backend.ran["linear"]

    # In each of 3 steps, a stage runs its 4 linear layers on the batches of 2 trainers.
    assert cluster.call(run) == {"trainer0": 24, "trainer1": 24}


@pytest.mark.slow
def test_evaluation_and_generate(cluster):
    def run():
        pair = pair_for("gpt2", PP).train(2)
        prompt = {"input_ids": text(1)["input_ids"], "do_sample": False, "pad_token_id": 0}
        lengths = {"max_new_tokens": 3 + 2 * dist.get_rank()}
        models = pair.model.eval(), pair.twin.eval()
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                ours, theirs = (model(**text(2)) for model in models)
                close((ours.loss, ours.logits), (theirs.loss, theirs.logits), 1e-5)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            close(*(model.generate(**prompt, **lengths) for model in models))
        for model in models:
            model.train()
        pair.train(1)  # trainer0 comes here while trainer1 still generates
        if dist.get_rank() == 0:
            with torch.no_grad():
                close(*(model(**text(3)).logits for model in models))

    cluster.call(run)


DELAY = 0.03


def test_the_profile_finds_the_slow_stage(cluster):
    def run():
        class Slow(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                time.sleep(DELAY)
                return x.clone()

            @staticmethod
            def backward(ctx, grad):
                time.sleep(DELAY)
                return grad

        nbdist.spmd.rule(Slow)(lambda x: nbdist.spmd.Rule({x: "..."}, "..."))
        model = zoo.mlp().to(nbdist.comm.world().device, torch.float64)
        model[2].register_forward_hook(lambda module, args, output: Slow.apply(output))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        nbdist.distribute(model, optimizer, Plan(PP, stages=["2"], microbatches=4))
        for number in range(4):
            zoo.mlp_loss(model, number).backward()
            optimizer.step()

    cluster.call(run)
    profile = cluster.profile(steps=3)
    slow, other = profile.seconds["trainer1"], profile.seconds["trainer0"]
    assert min(slow["forward"], slow["backward"]) >= 4 * DELAY
    assert other["wait"] > 4 * DELAY and profile.slowest == "trainer1"


def test_an_error_in_one_stage_leaves_the_job_usable(cluster):
    cluster.run(
        "from tests.pipeline.staged_zoo import *\npair = pair_for('skips', {'pp': 2}).train(1)"
    )
    if cluster.gather("device.type")["trainer0"] == "cpu":  # a GPU would assert
        for bad in "tokens(0) + 11 * rank, tokens(0)", "tokens(0), tokens(0) + 11 * (1 - rank)":
            with pytest.raises(nbdist.WorkerError, match=r"out of (range|bounds)"):
                cluster.run(f"rank = dist.get_rank()\npair.model({bad})")
    with pytest.raises(nbdist.WorkerError, match="ZeroDivisionError"):
        cluster.run("loss = pair.loss(pair.model, 0)\n1 / dist.get_rank()\nloss.backward()")
    cluster.run("pair.train(2)")


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (["unused"], "No stage can begin at unused: the forward pass never calls it"),
        (["embed"], "Stage 0 would have nothing to compute: no op up to embed"),
        (["blocks.2", "blocks.1"], "blocks.1 runs before blocks.2, but comes after it"),
        (["blocks.1", "blocks.1.0"], "Stage 1 would have nothing to compute"),
    ],
)
def test_a_cut_that_cannot_work_is_refused(stages, message):
    plan = Plan({"pp": len(stages) + 1}, stages=stages)
    with pytest.raises(nbdist.PlanError, match=message):
        nbdist.explain(Skips(), plan, (torch.ones(2, 3, dtype=torch.long),))


def test_a_refused_cut_changes_nothing(cluster):
    def run():
        pair = pair_for("skips", PP).train(1)
        with pytest.raises(nbdist.PlanError, match="never calls it"):
            pair.job.apply(Plan(PP, stages=["unused"]))
        pair.train(1)

    cluster.call(run)
