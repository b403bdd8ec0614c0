"""The models whose training steps are timed. Every process builds the same weights and batches."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


@dataclass(frozen=True)
class Workload:
    """``rows`` and ``length`` are those of one trainer's batch."""

    rows: int
    length: int

    def build(self) -> nn.Module:
        raise NotImplementedError

    def blocks(self, model: Any) -> list[nn.Module]:
        """What FSDP2 and `parallelize_module` are applied to."""
        raise NotImplementedError

    def batch(self, length: int, generator: torch.Generator) -> torch.Tensor:
        """Two trainers' rows."""
        raise NotImplementedError

    def loss(self, model: nn.Module, x: torch.Tensor) -> torch.Tensor:
        return model(input_ids=x, labels=x, use_cache=False).loss

    def tensor_parallel_pins(self) -> dict[str, Any]:
        """Megatron's layout of each block, for nbdist."""
        raise NotImplementedError

    def columns_and_rows(self, block: Any) -> tuple[list[str], list[str]]:
        """Ready a block for `parallelize_module`, and name the layers to split each way."""
        raise NotImplementedError


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.norm1(x)
        q, k, v = (f(h).unflatten(-1, (-1, 16)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


@dataclass(frozen=True)
class Blocks(Workload):
    """Transformer blocks with separate Q, K and V, and heads of 16."""

    width: int
    depth: int = 2

    def __str__(self) -> str:
        return f"width {self.width}"

    def build(self) -> nn.Module:
        return nn.Sequential(*(Block(self.width) for _ in range(self.depth)))

    def blocks(self, model: Any) -> list[nn.Module]:
        return list(model)

    def batch(self, length: int, generator: torch.Generator) -> torch.Tensor:
        return torch.randn(2 * self.rows, length, self.width, generator=generator)

    def loss(self, model: nn.Module, x: torch.Tensor) -> torch.Tensor:
        return model(x).float().square().mean()

    def tensor_parallel_pins(self) -> dict[str, Any]:
        return {"*.q.weight": ("tp", None), "*.up.weight": ("tp", None)}

    def columns_and_rows(self, block: Any) -> tuple[list[str], list[str]]:
        return ["q", "k", "v", "up"], ["o", "down"]


class EncoderLayers(Blocks):
    """PyTorch's own transformer blocks, which `parallelize_module` can't split."""

    def build(self) -> nn.Module:
        shape = self.width, 4, 4 * self.width, 0.0
        layers = (nn.TransformerEncoderLayer(*shape, batch_first=True) for _ in range(self.depth))
        return nn.Sequential(*layers)


class DistilGPT2(Workload):
    """The pretrained model of 82M parameters, without dropout."""

    def __str__(self) -> str:
        return "distilgpt2"

    def build(self) -> nn.Module:
        from transformers import GPT2LMHeadModel, logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
        return GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", **dropout).train()

    def blocks(self, model: Any) -> list[nn.Module]:
        return list(model.transformer.h)

    def batch(self, length: int, generator: torch.Generator) -> torch.Tensor:
        return torch.randint(50257, (2 * self.rows, length), generator=generator)

    def tensor_parallel_pins(self) -> dict[str, Any]:
        return {"*.c_attn.weight": (None, "tp"), "*.c_fc.weight": (None, "tp")}

    def columns_and_rows(self, block: Any) -> tuple[list[str], list[str]]:
        """`parallelize_module` knows no Conv1D, so each becomes the equal `nn.Linear`.

        Q, K and V stay one product. Its outputs are reordered as Megatron's are, so that each
        trainer's half holds its own heads of all three.
        """
        columns, rows = ["attn.c_attn", "mlp.c_fc"], ["attn.c_proj", "mlp.c_proj"]
        for path in columns + rows:
            conv = block.get_submodule(path)
            order = torch.arange(conv.nf, device=conv.weight.device)
            if path == "attn.c_attn":
                order = order.view(3, 2, -1).transpose(0, 1).flatten()
            linear = nn.Linear(*conv.weight.shape, device="meta")
            linear.weight = nn.Parameter(conv.weight.detach().T[order].contiguous())
            linear.bias = nn.Parameter(conv.bias.detach()[order])
            block.set_submodule(path, linear)
        block.attn.split_size //= 2
        return columns, rows


class TinyLlama(Workload):
    """32 layers of width 64: so little arithmetic that a step's time is the host's work."""

    def build(self) -> nn.Module:
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 64, "intermediate_size": 256, "vocab_size": 256}
        return LlamaForCausalLM(LlamaConfig(num_hidden_layers=32, num_attention_heads=4, **sizes))

    def batch(self, length: int, generator: torch.Generator) -> torch.Tensor:
        """Both trainers have the same rows, so that one process with those has their losses."""
        return torch.randint(256, (self.rows, length), generator=generator).repeat(2, 1)

    def tensor_parallel_pins(self) -> dict[str, Any]:
        return {"*.q_proj.weight": ("tp", None), "*.gate_proj.weight": ("tp", None)}
