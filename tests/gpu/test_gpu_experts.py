"""Experts that stay on their GPUs."""

from functools import partial

import pytest
import torch.distributed as dist

from tests.experts import mixtures
from tests.experts.mixtures import by_expert
from tests.spmd.harness import Pair


def train(build, loss, recompute):

    plan = by_expert({"ep": dist.get_world_size()}, recompute=recompute)
    pair = Pair(build, plan, loss, ddp=False).train(4)
    return len(pair.job.tokens_per_expert)


def test_a_trainer_whose_experts_get_no_tokens(gpus):
    build = partial(mixtures.mixture, shunned=(2, 3))
    assert gpus.call(train, build, mixtures.mixture_loss, "2")["trainer0"] == 2


@pytest.mark.slow
def test_mixtral(gpus):
    gpus.reset_traffic()
    assert gpus.call(train, mixtures.transformer, mixtures.text_loss, None)["trainer0"] == 2
    assert mixtures.expert_bytes(gpus) == 0
