"""Models for pipelines: how to build each, its cuts, its pins along "tp", and a ragged loss."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import nbdist
from tests.spmd import zoo
from tests.spmd.harness import COLUMNS, ROWS, Pair, randint, randn


def text(number):
    """Step 0 is alike on all trainers. Then rows, lengths and padding differ."""
    rank = dist.get_rank()
    rows, length = (2 + (rank + number) % 4, 4 + (rank * number) % 3) if number else (4, 6)
    ids = randint(number, zoo.VOCABULARY, rows, length)
    mask = torch.ones_like(ids)
    if number and (rank + number) % 2:
        mask[0, 3:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def text_loss(call, number):
    return call(**text(number)).loss


def cnn_loss(call, number):
    rows = 3 + number * (dist.get_rank() + 1) % 3
    return F.cross_entropy(call(randn(number, rows, 1, 8, 8)), randint(number, 3, rows))


class Skips(nn.Module):
    """A skip connection past every cut, a mask, a tied weight, and a weight that is rarely used."""

    def __init__(self):
        super().__init__()
        self.rare = nn.Linear(6, 6)
        self.embed = nn.Embedding(11, 6)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(4))
        self.unused = nn.Linear(2, 2)
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids, labels=None, branch=False):
        x = first = self.embed(ids)
        for block in self.blocks:
            x = x + block(x) * (ids > 0)[..., None]
        logits = self.head((self.rare(x) if branch else x) + first)
        if labels is None:
            return logits
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits


def tokens(number, ragged=True):
    more = ragged * number * (dist.get_rank() + 1)
    return randint(number, 11, 4 + more % 3, 3 + more % 2)


def skips_loss(call, number):
    ids = tokens(number)
    return call(ids, ids.flip(1), branch=number % 3 == 1 + dist.get_rank())[0]


def layers(prefix):
    return {2: [[f"{prefix}.1"], [f"{prefix}.3"]], 4: [[f"{prefix}.{n}" for n in (1, 2, 3)]]}


def moved(cuts, last):
    return cuts | {4: [*cuts[4], [*cuts[4][0][1:], last]]}


# For each number of stages, the first cuts and those that they move to.
MODELS = {
    "gpt2": (
        lambda: zoo.gpt2(n_layer=4),
        moved(layers("transformer.h"), "lm_head"),
        {"*.c_attn.weight": COLUMNS, "*.c_fc.weight": COLUMNS, "lm_head.weight": ROWS},
        text_loss,
    ),
    "llama": (
        lambda: zoo.llama(num_hidden_layers=4),
        moved(layers("model.layers"), "model.norm"),
        zoo.LLAMA_PINS,
        text_loss,
    ),
    "cnn": (
        zoo.cnn,
        {2: [["4"], ["1"]], 4: [["1", "4", "8"], ["3", "5", "7"]]},
        {"0.weight": zoo.CONV, "8.weight": COLUMNS},
        cnn_loss,
    ),
    "skips": (
        Skips,
        moved(layers("blocks"), "head"),
        {"blocks.*.0.weight": ROWS, "head.weight": ROWS},
        skips_loss,
    ),
}


def plan_for(name, mesh, moved=False, place=None, **options):
    _, cuts, pins, _ = MODELS[name]
    place = (pins if "tp" in mesh else {}) | (place or {})
    options = {"microbatches": 8} | options
    return nbdist.Plan(mesh=mesh, stages=cuts[mesh["pp"]][moved], place=place, **options)


def pair_for(name, mesh, **options):
    build, _, _, loss = MODELS[name]
    return Pair(build, plan_for(name, mesh, **options), loss)
