"""What can't be compiled runs eagerly, gives DDP's results, and says why once."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nbdist
from nbdist import Plan
from nbdist.job.compiling import Compilation
from tests.compile.counting import (
    PLANS,
    SHARDED,
    Block,
    Counting,
    Stack,
    blocks_in_place,
    compile_warnings,
    compiled_twins,
    in_place,
    rows,
    stack_step,
    wrapped,
)
from tests.job.twins import Twins
from tests.support.cases import mostly_slow


def stack_of(kind):
    def build():
        model = Stack()
        model.blocks = nn.ModuleList(kind(4, 6) for _ in range(3))
        return model

    return build


class Branching(Block):
    def forward(self, x):
        self.up.weight.data.mul_(0.9)
        hidden = self.up(x)
        return self.down(hidden if hidden.sum() > 0 else -hidden)


class Shrinking(Block):
    def forward(self, x):
        self.up.weight.data.mul_(0.9)
        return super().forward(x)


class Decorated(Block):
    forward = torch.compile(Block.forward, backend="eager")


class Reaching(Stack):
    def forward(self, x):
        return (F.linear(super().forward(x)[0], self.head.weight.t()),)


def trained(plan, way, build=Stack, step=stack_step, **options):
    """The backend and the warnings of three steps that matched DDP's."""
    backend = Counting()
    with compile_warnings() as texts:
        twins = compiled_twins(plan, way, build=build, **{"backend": backend} | options)
        twins.train(3, step)
    twins.check()
    return backend, texts


def test_a_graph_break_in_a_block_that_changes_its_weight(cluster):
    def run():
        backend, (text,) = trained(SHARDED, blocks_in_place, stack_of(Branching), fullgraph=True)
        assert text.startswith("Part of Branching") and "test_eager_fallbacks.py:" in text
        assert backend.ran["linear"] == 18
        backend, texts = trained(SHARDED, blocks_in_place, stack_of(Shrinking))
        assert (backend.ran["linear"], texts) == (18, [])

    cluster.call(run)


@pytest.mark.parametrize("name", mostly_slow(["sharded", "split"], lambda name: name == "sharded"))
def test_a_backend_that_fails(cluster, name):
    def run():
        def broken(graph, inputs):
            raise OSError("no compiler")

        _, (text,) = trained(PLANS[name], blocks_in_place, backend=broken)
        assert "OSError: no compiler" in text

    cluster.call(run)


@pytest.mark.slow
def test_a_remote_module_and_a_weight_read_from_outside(cluster):
    def run():
        plan = Plan(place={"head.*": "ps0"}, run={"blocks.1.up": "ps0"})
        backend, texts = trained(plan, wrapped, Reaching)
        assert len(texts) == 2 and "remote module" in texts[0] and "head.weight" in texts[1]
        assert backend.ran["tanh"] == 9

    cluster.call(run)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sharded", "split"])
def test_a_compiled_training_step(cluster, name):
    def run():
        backend, twins = Counting(), Twins(PLANS[name], Stack)

        def step(side, x):
            loss = side.call(x)[0].square().mean()
            loss.backward()
            side.optimizer.step()
            side.optimizer.zero_grad()
            return loss

        steps = {twins.ours: torch.compile(step, backend=backend), twins.reference: step}
        with compile_warnings() as texts:
            twins.train(3, lambda side, number: steps[side](side, rows(number, 5, 4)))
        twins.check()
        assert (backend.ran["linear"], texts) == (3 * Stack.LINEARS, [])

    cluster.call(run)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sharded", "split"])
def test_a_decorated_forward(cluster, name):
    def run():
        before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        twins = Twins(PLANS[name], stack_of(Decorated))
        with compile_warnings() as texts:
            loss = stack_step(twins.ours, 0)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > before and not texts
        twins.close(loss, stack_step(twins.reference, 0))
        twins.check()

    cluster.call(run)


@pytest.mark.slow
def test_hooks_mistakes_and_the_end_of_the_job(cluster):
    def run():
        backend = Counting()
        twins = compiled_twins(SHARDED, in_place, backend=backend)
        with compile_warnings() as texts:
            twins.train(1, stack_step)
            for side in twins.ours, twins.reference:
                side.model.blocks[0].register_forward_hook(lambda module, args, out: out * 2)
                side.model.blocks[1].up.register_forward_hook(lambda module, args, out: out + 1)
            twins.train(1, stack_step)
            with pytest.raises(RuntimeError, match="must match the size") as raised:
                twins.ours.model(rows(0, 5, 3))
            assert type(raised.value) is RuntimeError
            backend.ran.clear()
            twins.train(1, stack_step)
            assert backend.ran["linear"] == Stack.LINEARS
        twins.check()
        twins.job.close()
        model, x = twins.ours.model.eval(), rows(0, 5, 4)
        backend.ran.clear()
        twins.close(model(x), copy.deepcopy(model)(x))
        assert (backend.ran["linear"], texts) == (Stack.LINEARS, [])

    cluster.call(run)


@pytest.mark.slow
def test_a_dynamic_table_and_sparse_rows(cluster):
    class Ranker(nn.Module):
        def __init__(self):
            super().__init__()
            self.users, self.items = nbdist.DynamicEmbedding(4), nn.Embedding(9, 4, sparse=True)
            self.score = nn.Linear(4, 1)

        def forward(self, ids):
            return self.score(self.users(ids) + self.items(ids)).square().mean()

    def losses(way):
        torch.manual_seed(0)
        model = Ranker().to(nbdist.comm.world().device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        nbdist.distribute(model, optimizer, Plan(place={"items.weight": "ps0"}))
        call, found = way(model), []
        for number in range(3):
            found.append(call(rows(number, 5).abs().long()))
            found[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return found

    def run():
        backend = Counting()
        with compile_warnings() as texts:
            compiled = losses(lambda model: torch.compile(model, backend=backend, fullgraph=True))
        torch.testing.assert_close(compiled, losses(lambda model: model))
        assert len(texts) == 2 and "dynamic table" in texts[0] and "sparse" in texts[1]
        assert backend.ran["linear"] == 3

    cluster.call(run)


def test_an_interrupt_as_a_region_is_left(cluster):
    def stop():
        twins = compiled_twins(SHARDED, blocks_in_place, backend="eager")
        nbdist.job.find("model").twins = twins
        with mock.patch.object(Compilation, "_take_back", side_effect=KeyboardInterrupt):
            twins.ours.model.eval()(rows(0, 5, 4))

    def go_on():
        twins = nbdist.job.find("model").twins
        assert all(isinstance(param, nn.Parameter) for param in twins.ours.model.parameters())
        twins.ours.model.train()
        twins.train(2, stack_step)
        twins.check()

    with pytest.raises((KeyboardInterrupt, nbdist.WorkerError)):
        cluster.call(stop)
    cluster.call(go_on)
