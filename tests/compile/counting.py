"""A backend that counts what it compiled and ran, and the ways to ask for compilation."""

import warnings
from collections import Counter
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn

import nbdist
from nbdist import Plan
from nbdist._torch.compiler import CompileWarning
from tests.job.twins import Twins


class Counting:
    """``graphs`` has the ops of each graph, and ``ran`` counts the ops of those that were run."""

    def __init__(self, backend="eager"):
        self.graphs, self.ran = [], Counter()
        self._backend = backend

    def __call__(self, graph, inputs):
        nodes = (node for node in graph.graph.nodes if node.op.startswith("call"))
        ops = Counter(getattr(node.target, "__name__", node.target) for node in nodes)
        compiled = torch._dynamo.lookup_backend(self._backend)(graph, inputs)
        self.graphs.append(ops)

        def run(*args):
            self.ran += ops
            return compiled(*args)

        return run

    def having(self, op):
        return sum(op in ops for ops in self.graphs)


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Stack(nn.Module):
    """Equal blocks with buffers, a parameter of its own, and a second output that may be unused."""

    LINEARS = 8

    def __init__(self, width=4, hidden=6):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))
        self.blocks = nn.ModuleList(Block(width, hidden) for _ in range(3))
        self.head, self.aside = nn.Linear(width, 2), nn.Linear(width, 2)

    def forward(self, x):
        x = x * self.gain
        for block in self.blocks:
            x = block(x)
        return self.head(x), self.aside(x)


def wrapped(model, blocks, **options):
    return torch.compile(model, **options)


def in_place(model, blocks, **options):
    model.compile(**options)
    return model


def blocks_in_place(model, blocks, **options):
    for block in blocks:
        block.compile(**options)
    return model


def blocks_wrapped(model, blocks, **options):
    for index, block in enumerate(blocks):
        blocks[index] = torch.compile(block, **options)
    return model


WAYS = wrapped, in_place, blocks_in_place, blocks_wrapped


@contextmanager
def compile_warnings():
    """Yields a list that has their texts afterwards."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(one.message) for one in caught if one.category is CompileWarning]


SHARDED = Plan(place={"*": ("dp",), "*[pnde].weight": ("dp", None)})
SPLIT = Plan(mesh={"tp": 2}, place={"blocks.0.up.weight": ("tp", None), "*.up.bias": ("tp",)})
PLANS = {
    "replicated": Plan(),
    "sharded": SHARDED,
    "served": Plan(place={"*": "ps0"}),
    "split": SPLIT,
}


def rows(number, *shape):
    generator = torch.Generator().manual_seed(100 * number + dist.get_rank())
    values = torch.randn(*shape, generator=generator, dtype=torch.float64)
    return values.to(nbdist.comm.world().device)


def finish(side, loss):
    loss.backward()
    side.optimizer.step()
    side.optimizer.zero_grad()
    return loss


def stack_step(side, number, count=5):
    return finish(side, side.call(rows(number, count, 4))[0].square().mean())


def compiled_twins(plan, way, before=False, build=Stack, **options):
    """Only nbdist's side is compiled. With ``before``, it is when `distribute` gets it."""
    distribute, made = nbdist.distribute, []

    def compile(model):
        made.append(way(model, getattr(model, "blocks", None), **options))
        return made[0]

    if before:
        nbdist.distribute = lambda model, *rest: distribute(compile(model), *rest)
    try:
        twins = Twins(plan, build)
    finally:
        nbdist.distribute = distribute
    twins.ours.call = made[0] if before else compile(twins.ours.model)
    return twins
