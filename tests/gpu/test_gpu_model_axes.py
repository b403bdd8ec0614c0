"""A transformer under a model axis, with a split vocabulary, on GPUs."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbdist
from tests.gpu.syncs import host_syncs
from tests.spmd.harness import ROWS, Pair, randint

PINS = dict.fromkeys(["embed.weight", "head.weight", "*.in_proj_weight", "*.linear1.weight"], ROWS)


class Decoder(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embed, self.head = nn.Embedding(13, 8), nn.Linear(8, 13)
        self.first, self.second = (
            nn.TransformerEncoderLayer(8, 2, 12, dropout, batch_first=True) for _ in range(2)
        )

    def forward(self, ids):
        x = self.first(self.embed(ids) * torch.tensor(2.0))  # a scalar that is on the CPU
        x = checkpoint(self.second, x, use_reentrant=False)
        return F.cross_entropy(self.head(x).flatten(0, 1), ids.flatten())


def batch(number, ragged):
    ids = randint(number, 13, 2, 3 + ragged * (dist.get_rank() + number % 2))
    return ids.to(nbdist.comm.world().device)


def pair(dropout, ragged):
    return Pair(
        lambda: Decoder(dropout).to(nbdist.comm.world().device),
        PINS,
        lambda call, number: call(batch(number, ragged)),
        {"dp": dist.get_world_size() // 2, "tp": 2},
        ddp=False,
    )


def train(ragged):
    return pair(0.0, ragged).train(3).fallbacks()


@pytest.mark.parametrize("ragged", [False, True])
def test_it_matches_plain_pytorch(gpus, ragged):
    assert gpus.call(train, ragged)["trainer0"] == []


def syncs_of_a_steady_step(ragged):
    both = pair(0.1, ragged)
    for ids in [batch(number, ragged) for number in range(4)]:
        with host_syncs() as syncs:
            both.model(ids).backward()
            both.optimizers[0].step()
            both.optimizers[0].zero_grad()
    return syncs


@pytest.mark.parametrize("ragged", [False, True])
def test_a_steady_step_with_dropout_makes_no_host_sync(real_gpus, request, ragged):
    if request.node.callspec.params["running"] == "shared":
        pytest.skip("Trainers that share a GPU pass their tensors through the host.")
    assert not any(real_gpus.call(syncs_of_a_steady_step, ragged).values())
