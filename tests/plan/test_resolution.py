"""Matching a plan to a model and a cluster."""

from dataclasses import replace

import pytest

from nbdist.plan import Device, ParamInfo, Plan, PlanError, Workers, resolve

PARAMS = [
    ParamInfo("embed.weight", ("embed.weight", "head.weight"), (100, 8)),
    ParamInfo("blocks.0.fc.weight", ("blocks.0.fc.weight",), (8, 8)),
    ParamInfo("blocks.0.fc.bias", ("blocks.0.fc.bias",), (8,)),
    ParamInfo("blocks.0.norm.weight", ("blocks.0.norm.weight",), (8,)),
    ParamInfo("scale[0]", ("scale[0]",), ()),
]
TABLE = ParamInfo("users.anchor", ("users.anchor",), (0,), kind="table")
MODULES = ["", "embed", "blocks", "blocks.0", "blocks.0.fc", "blocks.0.norm", "head", "users"]
WORKERS = Workers(("cpu", "cpu"), ("cpu", "cuda:1"), gpus=2)


def specs(params=PARAMS, workers=WORKERS, **arguments):
    resolved = resolve(Plan(**arguments), params, MODULES, workers)
    return {name: pin.spec for name, pin in resolved.pins.items()}


def test_no_plan_pins_nothing():
    resolved = resolve(None, PARAMS, MODULES, WORKERS)
    assert (resolved.mesh.axes, resolved.mesh.data, resolved.pins) == ((("dp", 2),), ("dp",), {})


def test_globs_cross_dots_skip_other_ranks_and_the_last_match_wins():
    place = {"blocks.*": "ps0", "blocks.*.weight": ("dp", None), "*.bias": "replicate"}
    assert specs(place=place) == {
        "blocks.0.fc.weight": ("dp", None),
        "blocks.0.fc.bias": (None,),
        "blocks.0.norm.weight": "ps0/cpu",
    }


def test_a_name_that_looks_like_a_glob_means_itself():
    assert specs(place={"scale[0]": "rank:1"}) == {"scale[0]": "trainer1/cpu"}


def test_a_tied_parameter_answers_to_each_name():
    assert specs(place={"head.weight": "ps0"}) == {"embed.weight": "ps0/cpu"}
    assert specs(place={"embed.weight": "ps0", "head.weight": "ps0/cpu"}) == specs(
        place={"h*": "ps0"}
    )
    assert specs(place={"embed.weight": "ps0", "head.*": "ps1"}) == {"embed.weight": "ps1/cpu"}


def test_tables_default_to_the_servers_or_else_the_trainers():
    def devices(workers=WORKERS, **place):
        pins = resolve(Plan(place=place), [*PARAMS, TABLE], MODULES, workers).pins
        return [str(block.device) for block in pins["users.anchor"].blocks]

    assert devices() == devices(**{"*": "replicate"}) == ["ps0/cpu", "ps1/cuda:1"]
    assert devices(Workers.of(2)) == ["trainer0/cpu", "trainer1/cpu"]
    assert devices(users=["ps1", "rank:0"]) == ["ps1/cpu", "trainer0/cpu"]


def test_a_module_that_runs_elsewhere_takes_its_parameters_along():
    plan = Plan(place={"*": "ps0"}, run={"blocks.*": "ps1/cuda:0"})
    resolved = resolve(plan, PARAMS, MODULES, WORKERS)
    assert resolved.run == {"blocks.0": Device("ps1", "cuda:0")}
    bias = resolved.pins["blocks.0.fc.bias"]
    assert (bias.spec, bias.module) == ("ps1/cuda:0", "blocks.0")
    assert resolved.pins["embed.weight"].module is None
    assert set(specs(run={"": "ps0"}).values()) == {"ps0/cpu"}


def test_activations():
    plan = Plan(place={"blocks.0.*:input": ("dp", None), ":output": ("dp",)})
    resolved = resolve(plan, PARAMS, MODULES, WORKERS)
    assert {key: layout.spec for key, layout in resolved.activations.items()} == {
        "blocks.0.fc:input": ("dp", None),
        "blocks.0.norm:input": ("dp", None),
        ":output": ("dp",),
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mesh": {"dp": 2, "tp": 2}}, "needs 4 trainers, but the cluster has 2"),
        ({"place": {"embed.wieght": "ps"}}, 'Did you mean "embed.weight"'),
        ({"place": {"block.*.weight": "ps"}}, "matches no parameter"),
        ({"place": {"blocks.0": "ps"}}, r'is a module. Write "blocks.0.\*"'),
        ({"place": {"embed.weight": ("dp",)}}, r'has 2 dims.*names 1. Write \("dp", None\)'),
        ({"place": {"*.bias": ("dp", None)}}, "fits none.*has 1 dim,"),
        ({"place": {"embed.weight": "ps2"}}, 'no worker ps2. Did you mean "ps1"'),
        ({"place": {"embed.weight": "trainer2"}}, "no worker trainer2"),
        ({"place": {"embed.weight": "ps0/cuda:2"}}, "last GPU is cuda:1"),
        ({"place": {"embed.weight": "ps"}, "workers": Workers.of(2)}, "--ps 1"),
        ({"place": {"embed.weight": ["ps0", "ps1"]}}, "not a dynamic table"),
        ({"place": {"embed.weight": "ps0", "head.weight": "ps1"}}, "one tied parameter"),
        ({"place": {"block.0:output": ("dp",)}}, 'Did you mean "blocks.0"'),
        ({"place": {"users": "replicate"}, "params": [TABLE]}, "is a dynamic table"),
        ({"run": {"towr": "ps0"}}, "not a submodule"),
        ({"run": {"blocks": "ps0", "blocks.0.fc": "ps1"}}, "is part of blocks"),
        ({"run": {"embed": "ps0", "head": "ps1"}}, "shares a tied parameter"),
        ({"run": {"users": "ps0"}, "params": [TABLE]}, "holds a dynamic table"),
        ({"run": {"blocks": "ps0"}, "place": {"blocks.0.fc.bias": "ps1"}}, "which is in run"),
        (
            {"place": {"*": ("dp", None)}, "params": [replace(PARAMS[0], splittable=False)]},
            "not element-wise",
        ),
    ],
)
def test_refusals_name_their_cause(arguments, message):
    with pytest.raises(PlanError, match=message) as refusal:
        specs(**arguments)
    assert refusal.value.field in arguments


def test_recompute_takes_the_outermost_matches_and_refuses_a_name_that_has_none():
    plan = Plan(recompute=["head", "blocks.*"])
    assert resolve(plan, PARAMS, MODULES, WORKERS).recompute == ("blocks.0", "head")
    with pytest.raises(PlanError, match=r'"block" is not a sub.*Did you mean "blocks"') as no:
        specs(recompute="block")
    assert (no.value.field, no.value.key) == ("recompute", "block")


def test_names_with_spaces_around_them_can_be_pinned():
    modules = ["", " a", " b", "b", "c "]
    params = [ParamInfo(f"{m}.w", (f"{m}.w",), (4,)) for m in modules[1:]]
    place = {" a.*": "ps", " a.w": ("dp",), "[ ]b.w": "ps0", " a:output": ("dp",)}
    found = resolve(Plan(place=place, run={"c ": "ps0"}), params, modules, WORKERS)
    pins = {name: pin.spec for name, pin in found.pins.items()}
    assert pins == {" a.w": ("dp",), " b.w": "ps0/cpu", "c .w": "ps0/cpu"}
    assert list(found.activations) == [" a:output"] and list(found.run) == ["c "]
