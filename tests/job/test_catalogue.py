"""Whatever training code does, under any plan and across live edits, equals DDP or raises.

The catalogue records which of its entries may raise, under which plans, and with what words.
NBDIST_CATALOGUE_SEED draws other uses, plans and edits.
"""

import os
import random
import re

import pytest

import nbdist
from tests.job.catalogue import USES, loop
from tests.support.cases import mostly_slow

SEED = os.environ.get("NBDIST_CATALOGUE_SEED", "0")
EDITS = [(1, "before"), (2, "before"), (1, "grads"), (1, "stepped"), (2, "update")]
PARTS = 4
QUICK = random.Random(SEED).sample(list(USES), 80)


def fault(cluster, names, plans, edit):
    """What is wrong with one run, if anything."""
    try:
        differences = cluster.call(loop.compare, names, plans, edit).values()
        wrong = next((f"DIFFERS at {one}" for one in differences if one), None)
    except nbdist.WorkerError as error:
        uses = (USES[name] for name in names)
        allowed = [use.error for use in uses if not use.plans.isdisjoint(plans)]
        expected = any(re.search(pattern, error.message) for pattern in allowed)
        wrong = None if expected else f"raises {error}"
    return wrong and f"{' + '.join(names)} under {' then '.join(plans)} at {edit}: {wrong}"


def check(cluster, runs):
    faults = [found for run in runs if (found := fault(cluster, *run))]
    assert not faults, "\n\n".join(faults)


def draws(name):
    """Two pairs of plans, each with an edit."""
    rng = random.Random(f"{SEED} {name} None")
    first = rng.choice(loop.PLANS)
    second = rng.choice([plan for plan in loop.PLANS if plan != first])
    edit = rng.choice(EDITS)
    others = rng.sample([plan for plan in loop.PLANS if plan not in (first, second)], 3)[:2]
    return [((name,), (first, second), edit), ((name,), tuple(others), rng.choice(EDITS))]


def with_stages(name):
    """Stages before the edit or after it."""
    rng = random.Random(f"{SEED} {name} staged")
    return (name,), tuple(rng.sample(["staged", rng.choice(loop.PLANS)], 2)), rng.choice(EDITS)


def test_the_catalogue_is_large_and_mostly_may_not_raise():
    assert sum(use.error is None for use in USES.values()) >= 100


@pytest.mark.parametrize("part", range(PARTS))
def test_a_draw_of_uses_across_an_edit(cluster, part):
    check(cluster, [draws(name)[0] for name in QUICK[part::PARTS]])


@pytest.mark.slow
@pytest.mark.parametrize("part", range(2 * PARTS))
def test_every_use_under_four_plans(cluster, part):
    names = list(USES)[part :: 2 * PARTS]
    check(cluster, [run for name in names for run in draws(name)[name in QUICK :]])


def with_remote_modules(name):
    """They run elsewhere before the edit or after it."""
    rng = random.Random(f"{SEED} {name} remote")
    return (name,), tuple(rng.sample(["remote", rng.choice(loop.PLANS)], 2)), rng.choice(EDITS)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_a_draw_of_uses_with_remote_modules(cluster, part):
    check(cluster, map(with_remote_modules, QUICK[part :: 2 * PARTS]))


def test_what_a_remote_module_cannot_do_is_named(cluster):
    names = [n for n, use in USES.items() if "remote" in use.plans and len(use.plans) < 4]
    check(cluster, [((n,), ("remote",) * 2, None) for n in (*names, "HookOnTheAccumulateGradNode")])


@pytest.mark.parametrize("part", mostly_slow(range(2 * PARTS), lambda part: part == 0))
def test_a_draw_of_uses_with_stages(cluster, part):
    check(cluster, map(with_stages, QUICK[part :: 2 * PARTS]))


@pytest.mark.parametrize("others", ["scale_and_clip", "clear"])
def test_one_trainer_reads_gradients_that_the_others_have_changed(cluster, others):
    names = (f"one_trainer_logs_gradients_while_the_others_{others}",)
    check(cluster, [(names, (plan, plan), EDITS[0]) for plan in ("sharded", "served", "staged")])


def test_a_difference_and_an_unrecorded_error_are_reported(cluster):
    def add_uses():
        from tests.job.catalogue.uses import at

        @at("stepped")
        def only_under_a_job(r):
            r.w.data.mul_(1 if r.job is None else 0.999)

        @at("stepped")
        def raises_under_a_job(r):
            assert r.job is None

    cluster.call(add_uses)
    try:
        USES["raises_under_a_job"] = USES["l2_term"]
        run = ("sharded", "served"), EDITS[0]
        assert "DIFFERS at loss of step 1" in fault(cluster, ("only_under_a_job",), *run)
        assert "raises" in fault(cluster, ("raises_under_a_job",), *run)
    finally:
        del USES["raises_under_a_job"]
