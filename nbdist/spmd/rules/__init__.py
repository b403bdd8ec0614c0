"""Op rules. Importing this package registers the built-in ones."""

from nbdist.spmd.rules import attention, elementwise, layers, losses, reductions, shapes
from nbdist.spmd.rules.language import Operand, Rule, Shard
from nbdist.spmd.rules.registry import rule

__all__ = [
    "Operand",
    "Rule",
    "Shard",
    "attention",
    "elementwise",
    "layers",
    "losses",
    "reductions",
    "rule",
    "shapes",
]
