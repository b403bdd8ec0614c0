"""Cutting tensors into blocks, and dealing them to servers."""

import random
from collections import Counter
from itertools import pairwise

import pytest

from nbdist.plan import ParamInfo, Plan, Workers, resolve


def deal(shapes, servers, place=None, splittable=True, **options):
    params = [ParamInfo(f"p{i}", (), s, splittable=splittable) for i, s in enumerate(shapes)]
    plan = Plan(place={"*": "ps"} | (place or {}), **options)
    pins = resolve(plan, params, [], Workers.of(1, servers)).pins
    return {param: getattr(pins[param.name], "blocks", ()) for param in params}


def seats(dealt):
    return [[block.device.index for block in blocks] for blocks in dealt.values()]


@pytest.mark.parametrize(
    ("shape", "options", "rows"),
    [
        ((1000, 100), {}, [334, 334, 332]),
        ((200, 100), {}, [100, 100]),
        ((163, 100), {}, [163]),
        ((2, 100_000), {}, [1, 1]),
        ((7, 4096), {}, [4, 3]),
        ((9, 2), {"ps_min_block": 6}, [3, 3, 3]),
        ((1000, 100), {"splittable": False}, [1000]),
        ((), {}, [1]),
        ((0, 4), {}, [0]),
    ],
)
def test_rows_per_block_on_three_servers(shape, options, rows):
    [blocks] = deal([shape], 3, **options).values()
    assert [block.stop - block.start for block in blocks] == rows


@pytest.mark.parametrize("seed", range(30))
def test_blocks_tile_each_tensor_and_balance_the_servers(seed):
    rng = random.Random(seed)
    servers = rng.randint(1, 5)
    shapes = [(rng.randint(1, 300), rng.choice([1, 30, 200])) for _ in range(rng.randint(2, 30))]
    elsewhere = {f"p{i}": "replicate" for i in range(1, len(shapes)) if rng.random() < 0.4}
    load, largest = Counter(), 0
    for param, blocks in deal(shapes, servers, elsewhere).items():
        if blocks:
            assert (blocks[0].start, blocks[-1].stop) == (0, param.shape[0])
            assert all(a.stop == b.start for a, b in pairwise(blocks))
            assert len({block.device for block in blocks}) == len(blocks)
        for block in blocks:
            size = (block.stop - block.start) * param.shape[1]
            assert size >= 8192 or len(blocks) == 1
            load[block.device.index] += size
            largest = max(largest, size)
    loads = [load[server] for server in range(servers)]
    assert max(loads) - min(loads) <= max(largest, 0.05 * max(loads))


def test_balancing_counts_tensors_that_are_pinned_to_a_server():
    assert seats(deal([(100, 100), (10, 10), (10, 10)], 2, {"p0": "ps1"})) == [[1], [0], [0]]


def test_changing_one_pin_leaves_the_other_blocks_alone():
    shapes = [(256, 256), (256,), (64, 64)] * 8
    before = seats(deal(shapes, 3))
    for index in range(len(shapes)):
        after = seats(deal(shapes, 3, {f"p{index}": "replicate"}))
        assert after[:index] + after[index + 1 :] == before[:index] + before[index + 1 :]


def test_round_robin_and_hash():
    shapes = [(10,), (200, 100), (10,), (10,)]
    assert seats(deal(shapes, 3, ps_balance="round_robin")) == [[0], [1, 2], [0], [1]]
    hashed = seats(deal(shapes, 3, ps_balance="hash"))
    assert seats(deal(shapes, 3, {"p0": "replicate"}, ps_balance="hash"))[1:] == hashed[1:]
    assert len({server for [server] in seats(deal([(4,)] * 20, 3, ps_balance="hash"))}) == 3
