"""Model axes: complete a layout for every tensor from a few pins, and run each trainer's share."""

from nbdist._torch.compiler import CompileWarning
from nbdist._torch.listening import reaching
from nbdist.spmd import presets
from nbdist.spmd.checks import LayoutError
from nbdist.spmd.completion import Completion, OpLayout, TensorLayout, complete
from nbdist.spmd.example import Example, abstract
from nbdist.spmd.executor import Executor, FallbackWarning
from nbdist.spmd.moe.stacks import experts
from nbdist.spmd.recorded_model import eager
from nbdist.spmd.recorder import Fallback
from nbdist.spmd.rules import Operand, Rule, Shard, rule
from nbdist.spmd.trace import Tracer
from nbdist.spmd.transfers import Collective

__all__ = [
    "Collective",
    "CompileWarning",
    "Completion",
    "Example",
    "Executor",
    "Fallback",
    "FallbackWarning",
    "LayoutError",
    "OpLayout",
    "Operand",
    "Rule",
    "Shard",
    "TensorLayout",
    "Tracer",
    "abstract",
    "complete",
    "eager",
    "experts",
    "presets",
    "reaching",
    "rule",
]
