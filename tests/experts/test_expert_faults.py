"""Experts where trainers disagree, are stopped, or hold tiles that outgrow the gathered window."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import nbdist
from nbdist import WorkerError, spmd
from nbdist.sharding import buckets
from tests.experts import mixtures
from tests.experts.mixtures import MixtureTwins, by_expert, mixture, mixture_loss
from tests.job.twins import Side, adamw
from tests.spmd.harness import close, randn

pytestmark = pytest.mark.slow


def train_in_small_buckets():
    """Backward gathers each tile again, and one trainer of each pair has no tokens to need it."""
    place = {"*": ("dp", None), "*.experts.*": ("ep", "dp", None)}
    with mock.patch.object(buckets, "sharded_bucket", lambda total: 64):
        for shunned, recompute in ((), None), ((2, 3), None), ((2, 3), "1"):
            plan = by_expert({"dp": 2, "ep": 2}, place, recompute=recompute)
            twins = MixtureTwins(plan, partial(mixture, shunned=shunned)).train(4)
            assert twins.job.mesh_store.buckets.reshards_after_forward
            twins.check()


def test_tiles_that_backward_gathers_again(clusters):
    clusters(4, 3).call(train_in_small_buckets)


def skip_a_layer():
    def loss(call, number):
        model = getattr(call, "module", call)
        skips = dist.get_rank() == 1 and number == 1
        with mock.patch.object(model[1], "forward", torch.clone if skips else model[1].forward):
            return mixture_loss(call, number)

    twins = MixtureTwins(loss=loss).train(1)
    with pytest.warns(spmd.FallbackWarning, match="another trainer is not making the same call"):
        twins.both(lambda side: twins.step(side, 1))
    twins.number = 2
    twins.train(1).check()


def test_a_trainer_that_skips_a_layer(cluster):
    cluster.call(skip_a_layer)


def test_a_backward_that_passes_the_experts_by_on_one_trainer(cluster):
    cluster.run("from tests.experts import mixtures\ntwins = mixtures.MixtureTwins().train(1)")
    with pytest.raises(WorkerError, match=r"out of step.*the backward of 2\.experts"):
        cluster.run("""
loss = mixtures.mixture_loss(twins.ours.model, 1)
(twins.ours.model[3].bias.sum() if rank else loss).backward()
""")
    cluster.run("twins.train(1).check()")


def differentiate_twice():
    twins = MixtureTwins()

    def second_order(side):
        x = randn(0, 3, 4).requires_grad_()
        (grad,) = torch.autograd.grad(side.model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)

    with pytest.raises(RuntimeError, match=r"create_graph=True .* 2\.experts"):
        second_order(twins.ours)
    with twins.job.gathered():
        twins.both(second_order)


def test_second_order_gradients_need_gathered_weights(cluster):
    cluster.call(differentiate_twice)


def load_checkpoint_and_generate(folder):
    """From the meta device, with transformers' own checkpointing, of the reentrant kind."""
    torch.manual_seed(0)
    plain = mixtures.transformer(output_router_logits=False)
    if dist.get_rank() == 0:
        plain.save_pretrained(folder)
    dist.barrier()
    with torch.device("meta"):
        model = mixtures.transformer(output_router_logits=False)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    nbdist.distribute(model, None, nbdist.presets.expert_parallel(model), weights=folder)
    plain.to(nbdist.comm.world().device)
    for one in model, plain:
        mixtures.text_loss(one.train(), 0).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        dist.all_reduce(theirs.grad)
        close(ours.grad.clone(), theirs.grad / 2, 1e-5)
    prompt, count = mixtures.zoo.text(0)["input_ids"], 2 + dist.get_rank()
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    close(*(one.eval().generate(prompt, **options) for one in (model, plain)))


def test_pretrained_weights_and_generations_of_different_lengths(cluster, tmp_path):
    cluster.call(load_checkpoint_and_generate, str(tmp_path))


def resume_under_other_plans():
    twins = MixtureTwins().train(2)
    for plan in nbdist.Plan(place={"*.experts.*": "ps"}), by_expert(), by_expert():
        model = mixture().to(nbdist.comm.world().device, torch.float64)
        optimizer = adamw(model)
        twins.job = nbdist.distribute(model, optimizer, plan, resume=True)
        twins.ours = Side(model, optimizer, model, twins.job.no_sync, schedule=False)
        assert twins.job.step == twins.number
        twins.train(2).check()


def test_a_new_model_resumes_from_experts_and_into_them(cluster):
    cluster.call(resume_under_other_plans)
