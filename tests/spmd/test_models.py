"""Unmodified models match DDP, are really split, and send what was predicted."""

import re
from collections import Counter
from itertools import product

import pytest
import torch

from tests.spmd import zoo
from tests.spmd.harness import Pair, close, measured
from tests.support.cases import mostly_slow

BLOCK_WEIGHT = re.compile(r"(layers?|h)\.\d\.(?!.*([nN]orm|ln_)).*weight")


def train(name, mesh):
    pair = Pair(*zoo.ZOO[name], mesh).train(5)
    weights = [name for name, _ in pair.model.named_parameters() if BLOCK_WEIGHT.search(name)]
    whole = [name for name in weights if name not in pair.specs()]
    return len(weights), whole, pair.fallbacks(), pair.completion.fallbacks


@pytest.mark.parametrize(
    ("dp", "name"),
    mostly_slow(
        product([1, 2], zoo.ZOO), lambda case: case[0] == 1 or case[1] in ("cnn", "encoder")
    ),
)
def test_matches_ddp(clusters, dp, name):
    mesh = {"tp": 2} if dp == 1 else {"dp": dp, "tp": 2}
    cluster = clusters(2, 1) if len(mesh) == 1 else clusters(4, 3)
    for weights, whole, fallbacks, predicted in cluster.call(train, name, mesh).values():
        assert weights == {"mlp": 0, "cnn": 0, "llama": 14, "bert": 12}.get(name, 8)
        assert (whole, fallbacks, predicted) == ([], [], [])


def one_step(name):
    pair = Pair(*zoo.ZOO[name], ddp=False)
    pair.loss(pair.model, 0).backward()
    return pair.predicted()


@pytest.mark.parametrize("name", ["cnn", "gpt2"])
def test_predicted_bytes_are_measured(cluster, name):
    cluster.reset_traffic()
    predicted = sum(cluster.call(one_step, name).values(), Counter())
    assert predicted
    assert measured(cluster) == predicted


def count_all_reduces():
    from nbdist.comm.groups import Group

    pair, calls, original = Pair(*zoo.ZOO["llama"]).train(1), [], Group.all_reduce
    Group.all_reduce = lambda self, *args: calls.append(args) or original(self, *args)
    try:
        pair.loss(pair.model, 1).backward()
        pair.optimizers[0].step()
    finally:
        Group.all_reduce = original
    return len(calls)


def test_llama_makes_four_all_reduces_a_block(cluster):
    assert set(cluster.call(count_all_reduces).values()) == {4 * 2}


def generate():
    pair = Pair(*zoo.ZOO["llama"]).train(1)
    prompt, options = zoo.text(0)["input_ids"], {"max_new_tokens": 3, "min_new_tokens": 3}
    close(*(m.eval().generate(prompt, do_sample=False, **options) for m in (pair.model, pair.twin)))
    with torch.inference_mode():
        ours, theirs = pair.model(prompt), pair.twin(prompt)
    close(ours.logits, theirs.logits)
    close(*(one.past_key_values.layers[1].keys for one in (ours, theirs)))
    assert type(ours.logits) is torch.Tensor


def test_caches_and_generation_see_their_own_rows(cluster):
    cluster.call(generate)


def checkpointed(reentrant):
    def build():
        model = zoo.llama()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    pair = Pair(build, zoo.LLAMA_PINS, zoo.text_loss, ddp=False).train(4)
    return len(pair.specs()), pair.fallbacks()


@pytest.mark.parametrize("reentrant", [False, True])
def test_llama_stays_split_under_checkpointing(cluster, reentrant):
    assert cluster.call(checkpointed, reentrant)["trainer0"] == (14, [])


def check_stages():
    pair = Pair(*zoo.ZOO["encoder"], {"dp": 2, "tp": 2}).train(1)
    pair.executor.check = True  # every result and gradient is now compared with its layout
    pair.train(1)
    pair.loss(pair.model, 2).backward()
    shards = {slot.name: shard for slot, shard in pair.job.mesh_store.shards.items()}
    updates = [op for op in pair.completion.ops if op.stage == "update" and op.name in shards]
    for op in updates:
        shard, mesh, rank = shards[op.name], pair.completion.mesh, torch.distributed.get_rank()
        real = (shard.value, shard.grad, shard.state["exp_avg"], shard.state["step"])
        for tensor, said in zip(real, op.inputs, strict=False):
            assert tensor.shape == said.layout.local_shape(said.shape, mesh, rank)
    return len(updates)


def test_a_real_run_has_the_completed_layouts(clusters):
    assert clusters(4, 3).call(check_stages)["trainer3"] == 2 * 6
