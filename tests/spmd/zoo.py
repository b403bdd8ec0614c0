"""Unmodified models at tiny sizes: for each, how to build it, a few pins, and a step's loss."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from tests.spmd.harness import COLUMNS, ROWS, randint, randn

VOCABULARY = 37


def mlp():
    return nn.Sequential(nn.Linear(4, 5), nn.ReLU(inplace=True), nn.Linear(5, 3))


def mlp_loss(call, number):
    return F.cross_entropy(call(randn(number, 6, 4)), randint(number, 3, 6))


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 5, 3, padding=1), nn.BatchNorm2d(5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(5, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)),
    )


def cnn_loss(call, number):
    return F.cross_entropy(call(randn(number, 4, 1, 8, 8)), randint(number, 3, 4))


def encoder():
    layer = nn.TransformerEncoderLayer(12, 3, 10, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def encoder_loss(call, number):
    lengths = 2 + randint(number, 4, 3, 1)
    padding = torch.arange(5, device=lengths.device) >= lengths
    return F.mse_loss(call(randn(number, 3, 5, 12), None, padding), randn(number + 50, 3, 5, 12))


def gpt2(**options):
    from transformers import GPT2Config, GPT2LMHeadModel

    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 4, "n_positions": 64}
    return GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, **sizes | dropout | options))


SIZES = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 2,
    "hidden_size": 16,
    "num_attention_heads": 4,
    "intermediate_size": 21,
}


def llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(num_key_value_heads=2, **SIZES | options))


def bert():
    from transformers import BertConfig, BertForMaskedLM

    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return BertForMaskedLM(BertConfig(**SIZES, **dropout))


def text(number):
    """Step 0 is alike on all trainers. Then only some pad, then rows and lengths differ too."""
    rank = dist.get_rank()
    rows, length = (2 + rank, 5 + 2 * rank) if number == 3 else (3, 7)
    ids = randint(number, VOCABULARY, rows, length)
    mask = torch.ones_like(ids)
    if number == 4 or (number == 2 and rank % 2):
        mask[0, 3 + rank % 2 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def text_loss(call, number):
    return call(**text(number)).loss


CONV = ("tp", None, None, None)
LLAMA_PINS = {"*.q_proj.weight": ROWS, "*.up_proj.weight": ROWS}
ZOO = {
    "mlp": (mlp, {"0.weight": ROWS}, mlp_loss),
    "cnn": (cnn, {"0.weight": CONV, "8.weight": COLUMNS}, cnn_loss),
    "encoder": (encoder, {"*.in_proj_weight": ROWS, "*.linear1.weight": ROWS}, encoder_loss),
    "gpt2": (
        gpt2,
        {"*.c_attn.weight": COLUMNS, "*.c_fc.weight": COLUMNS, "lm_head.weight": ROWS},
        text_loss,
    ),
    "llama": (llama, LLAMA_PINS, text_loss),
    "bert": (bert, {"*.query.weight": ROWS, "*.intermediate.dense.weight": ROWS}, text_loss),
}
