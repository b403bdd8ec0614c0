"""Moves that involve servers."""

import io
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import nbdist
from nbdist import Plan, comm
from nbdist.ps.dense import pieces
from nbdist.ps.pipe import Pipe
from nbdist.sharding.store import Content, ContentSpec
from nbdist.sharding.tiles import whole_tile
from tests.job.twins import Twins


class Towers(nn.Module):
    """Each tower has a table, a sparse embedding and a dense layer."""

    def __init__(self, count):
        super().__init__()
        self.tables = nn.ModuleList(nbdist.DynamicEmbedding(2) for _ in range(count))
        self.words = nn.ModuleList(nn.Embedding(4, 2, sparse=True) for _ in range(count))
        self.layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(count))

    def forward(self, ids):
        towers = zip(self.tables, self.words, self.layers, strict=True)
        return sum(layer(table(ids) + words(ids)).sum() for table, words, layer in towers)


def test_a_move_makes_as_many_exchanges_for_any_number_of_tensors(cluster):
    plans = [
        Plan(place={"*": "ps0"}),
        Plan(place={"*": "trainer1"}, ps_mode="async"),
        Plan(place={"*": "ps0"}, ps_mode="geo"),
        Plan(place={"layers.*.weight": ("dp", None), "tables.*": "trainer0"}),
    ]

    def exchanges(count):
        model, counts = Towers(count), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)  # sparse state too
        job = nbdist.distribute(model, optimizer)
        for plan in plans:
            model(torch.arange(3)).backward()
            optimizer.step()  # and the gradients move too
            with mock.patch.object(
                comm.Group, "share", autospec=True, side_effect=comm.Group.share
            ) as share:
                job.apply(plan)
            counts.append(share.call_count)
        return counts

    few, many = cluster.call(exchanges, 1), cluster.call(exchanges, 5)
    assert few == many and min(few["trainer0"]) > 0


@pytest.mark.parametrize("mode", ["async", "geo"])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_move_out_of_independent_steps_takes_the_mean_gradient(cluster, mode, sparse):
    def step(side, number):
        side.optimizer.step()
        return side.model.state_dict()

    def run():
        twins = Twins(
            Plan(place={"*": "ps0"}, ps_mode=mode),
            lambda: nn.Embedding(6, 2, sparse=sparse),
            lambda model: torch.optim.SGD(model.parameters(), 0.1),
        )
        for side in twins.ours, twins.reference:
            side.call(torch.tensor([0, 1 + dist.get_rank()])).sin().sum().backward()
        twins.job.apply(None)
        assert twins.ours.model.weight.grad.is_sparse == sparse
        twins.train(1, step)

    cluster.call(run)


def test_a_model_with_a_table_can_be_saved_once_its_job_is_closed(cluster):
    def run():
        model, file = Towers(1), io.BytesIO()
        job = nbdist.distribute(model, torch.optim.SGD(model.parameters(), 0.1))
        output = model(torch.arange(3))
        job.close()
        torch.save(model, file)
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        torch.testing.assert_close(loaded(torch.arange(3)), output)

    cluster.call(run)


def test_pieces_cover_a_tile_once_and_are_bounded():
    entries = pieces.entries_of(ContentSpec("dense"), torch.float32)
    whole = torch.arange(7.0 * 9 * 4).view(7, 9, 4)
    tile = (((1, 3), (4, 7)), ((0, 2), (3, 9)), ((0, 4),))
    for limit in 8, 24, 100, 400, 10_000:
        assembly, count = pieces.Assembly(tile, entries, torch.device("cpu")), 0
        with mock.patch.object(pieces, "PIECE_BYTES", limit):
            for box in pieces.boxes(tile, entries):
                piece = pieces.piece_of(
                    Content(whole, -whole), whole_tile(whole.shape), box, entries
                )
                assert sum(pieces.bytes_by_kind(piece).values()) <= limit
                assembly.put(box, piece)
                count += piece[pieces.VALUE].numel()
        content, wanted = assembly.finish(), whole[[1, 2, 4, 5, 6]][:, [0, 1, *range(3, 9)]]
        assert count == wanted.numel()
        assert torch.equal(content.value, wanted) and torch.equal(content.grad, -wanted)


def test_a_move_goes_straight_between_owners_in_bounded_pieces(clusters):
    def step(side, number):
        side.optimizer.step()
        side.optimizer.zero_grad()
        generator = torch.Generator().manual_seed(10 * number + dist.get_rank())
        x = torch.randn(3, 12, generator=generator).double().to(comm.world().device)
        side.call(x).square().sum().backward()
        return nn.utils.clip_grad_norm_(side.model.parameters(), 0.1)  # it moves with its scale

    def start():
        plan = Plan(place={"*": (None, "dp")})
        nbdist.moving_twins = Twins(plan, lambda: nn.Linear(12, 12, bias=False), schedule=False)
        nbdist.moving_twins.train(2, step)

    def move(plan):
        twins, sizes, send = nbdist.moving_twins, [0], Pipe.send

        def sending(pipe, *args):
            sizes.append(size := send(pipe, *args))
            return size

        with (
            mock.patch.object(pieces, "PIECE_BYTES", 320),
            mock.patch.object(Pipe, "send", sending),
        ):
            twins.job.apply(plan)
        twins.train(1, step)
        return max(sizes)

    cluster, whole = clusters(4, 3), 12 * 12 * 8
    trainers, servers = [f"trainer{n}" for n in range(4)], ["ps0", "ps1", "ps2"]
    cluster.call(start)
    for place, links in (
        ("ps", dict.fromkeys(product(trainers, servers), whole // 12)),
        ("ps1", {("ps0", "ps1"): whole // 3, ("ps2", "ps1"): whole // 3}),
        ("trainer2", {("ps1", "trainer2"): whole}),
        (("dp", None), {("trainer2", f"trainer{n}"): whole // 4 for n in (0, 1, 3)}),
    ):
        cluster.reset_traffic()
        assert max(cluster.call(move, Plan(place={"*": place}, ps_min_block=4)).values()) <= 320
        for kind in "parameter", "gradient":
            assert cluster.traffic().select(phase="move", kind=kind).by("src", "dst") == links
    cluster.call(lambda: vars(nbdist).pop("moving_twins").check())


def test_sparse_gradients_and_state_move_between_blocks_and_shards(cluster):
    def step(side, number):
        side.optimizer.step()
        side.optimizer.zero_grad()
        side.call(torch.tensor([0, number, 3 + dist.get_rank()])).sin().sum().backward()

    def run():
        twins = Twins(
            Plan(place={"*": "ps0"}),
            lambda: nn.Embedding(6, 2, sparse=True),
            lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9),
            schedule=False,
        )
        twins.train(2, step)
        for place in "trainer1", "replicate", "ps0", "replicate":
            with mock.patch.object(pieces, "PIECE_BYTES", 100):
                twins.job.apply(Plan(place={"*": place}))
            twins.train(1, step)
        twins.close(twins.job.state_dict(), twins.reference.model.state_dict())

    cluster.call(run)


def test_gradients_and_state_move_between_stages_and_servers(cluster):
    def step(side, number):
        side.optimizer.step()
        side.optimizer.zero_grad()
        generator = torch.Generator().manual_seed(10 * number + dist.get_rank())
        x = torch.randn(2, 3, generator=generator).double().to(comm.world().device)
        side.call(x).square().mean().backward()

    def run():
        staged = Plan(mesh={"pp": 2}, stages=["1"])
        twins = Twins(
            staged, lambda: nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), schedule=False
        )
        twins.train(2, step)
        for plan in Plan(place={"*": "ps"}), staged:
            twins.job.apply(plan)
            twins.both(lambda side: nn.utils.clip_grad_norm_(side.model.parameters(), 0.1))
            twins.train(1, step)
        twins.check()

    cluster.call(run)
