"""The planner's peak beside what the allocator counts."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nbdist
import nbdist.planner
from nbdist import Plan
from tests.planner.zoo import bucket_limit
from tests.support.cases import mostly_slow

pytestmark = pytest.mark.parametrize("running", ["nccl"], indirect=True)
WIDTH, WORDS = 64, 256
SHARDED = {"*": ("dp",), "*.weight": ("dp", None)}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.Sequential(*(Block() for _ in range(8)))

    def forward(self, ids):
        return F.cross_entropy(self.head(self.blocks(self.embed(ids))).float(), ids)


def mlp(rows, device):
    return Model().to(device), {"ids": torch.arange(rows, device=device) % WORDS}


def llama(rows, device):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=WORDS, num_hidden_layers=4, use_cache=False, **sizes)
    ids = torch.arange(rows, device=device).view(-1, 32) % WORDS
    return LlamaForCausalLM(config).to(device), {"input_ids": ids, "labels": ids}


def peaks(build, plan, rows, optimizer_class):
    """The peak of a steady step, its prediction, and the plan.

    A number for ``plan`` is a limit for `autoplan`, as a share of the replicated plan's peak.
    """
    nbdist.job.close_all()
    gc.collect()
    here = nbdist.comm.world()
    F.linear(*torch.ones(2, 8, 8, device=here.device))  # cuBLAS keeps a workspace
    before = torch.cuda.memory_allocated()
    with bucket_limit(1 << 17):
        model, batch = build(rows, here.device)
        optimizer = optimizer_class(model.parameters())
        study = nbdist.planner.Study.of(model, batch, optimizer, here.workers)
        if not isinstance(plan, Plan):
            plan = study.autoplan(memory=plan * study.explain(None).peak)
        found = study.explain(plan)
        nbdist.distribute(model, optimizer, plan, example=batch)
        for _ in range(3):
            torch.cuda.reset_peak_memory_stats()
            getattr(output := model(**batch), "loss", output).backward()
            del output
            optimizer.step()
            optimizer.zero_grad()
        predicted = found.traffic.memory[str(here.workers.devices[here.name])]["peak"]
    return torch.cuda.max_memory_allocated() - before, predicted, plan


NAMES = "replicated", "sharded", "split", "served"


@pytest.mark.parametrize("name", mostly_slow(NAMES, lambda name: name == "sharded"))
def test_the_predicted_peak_is_within_15_percent(real_gpus, name):
    split = {"mesh": {"tp": len(real_gpus.trainers)}, "place": {"*up.weight": ("tp", None)}}
    options = {"sharded": {"place": SHARDED}, "split": split, "served": {"place": {"*": "ps0/cpu"}}}
    plan, ratios = Plan(**options.get(name, {})), {}
    for rows, optimizer_class, changes in (
        (8, torch.optim.AdamW, {}),
        (8, torch.optim.SGD, {"param_dtype": "bfloat16"}),
        (128, torch.optim.SGD, {}),
        (256, torch.optim.AdamW, {"param_dtype": "bfloat16", "reduce_dtype": "float32"}),
        (512, torch.optim.SGD, {"recompute": "blocks.*"}),
    ):
        found = real_gpus.call(peaks, mlp, plan.replace(**changes), rows, optimizer_class)
        measured, predicted, _ = found["trainer0"]
        ratios[rows, optimizer_class.__name__, str(changes)] = round(predicted / measured, 3)
    assert all(0.85 <= ratio <= 1.15 for ratio in ratios.values()), ratios


@pytest.mark.slow
def test_autoplan_s_plans_for_a_llama_need_what_it_predicts(real_gpus):
    ratios, plans = {}, []
    for rows, share in (32, 0.8), (256, 1.0), (256, 0.6):
        found = real_gpus.call(peaks, llama, share, rows, torch.optim.AdamW)
        measured, predicted, plan = found["trainer0"]
        ratios[rows, share] = round(predicted / measured, 3)
        plans.append(plan)
    assert all(0.85 <= ratio <= 1.15 for ratio in ratios.values()), (ratios, plans)
    assert plans[0].place and not plans[1].recompute and plans[2].recompute
