"""Plans with stages, and layouts on a sub-mesh."""

import pickle
from pathlib import Path

import pytest

import nbdist
from nbdist.plan import Layout, Mesh, ParamInfo, Plan, PlanError, Workers, layout_of, resolve
from nbdist.plan.tiles import tiles

FIXTURE = Path(__file__).with_name("plan_format_3.json")
PLAN = Plan(
    {"pp": 3, "dp": 2},
    place={"*.weight": ("dp", None)},
    stages=["blocks.1", "head"],
    microbatches=12,
)
PARAMS = [
    ParamInfo("scale", ("scale",), ()),
    ParamInfo("embed.weight", ("embed.weight", "head.weight"), (10, 4)),
    ParamInfo("ids.weight", ("ids.weight",), (10, 4), kind="sparse"),
    ParamInfo("blocks.0.fc.weight", ("blocks.0.fc.weight",), (4, 4)),
    ParamInfo("blocks.1.fc.weight", ("blocks.1.fc.weight",), (4, 4)),
    ParamInfo("norm.bias", ("norm.bias",), (4,)),
    ParamInfo("head.bias", ("head.bias",), (10,)),
]
MODULES = ["", "embed", "ids", "blocks", "blocks.0", "blocks.0.fc", "blocks.1", "blocks.1.fc"]
MODULES += ["norm", "head"]


def resolved(plan):
    return resolve(plan, PARAMS, MODULES, Workers.of(6, ps=1))


def test_version_3_is_read_and_written():
    assert Plan.load(FIXTURE) == PLAN
    assert PLAN.to_json() == FIXTURE.read_text()


def test_stages_count_in_every_form_of_a_plan():
    assert eval(PLAN.to_code(), {"nbdist": nbdist}) == PLAN == pickle.loads(pickle.dumps(PLAN))
    assert PLAN.pin("head.bias", "ps").stages == ("blocks.1", "head")
    assert PLAN != PLAN.replace(microbatches=6) != PLAN.replace(stages=["blocks.0", "head"])
    assert Plan({"pp": 2}, stages=" head ") == Plan({"pp": 2}, stages=["head"])


@pytest.mark.parametrize(
    ("changes", "field", "message"),
    [
        ({"mesh": {"dp": 6}}, "stages", r'has none.*mesh=\{"pp": 3\}'),
        ({"stages": ["head"]}, "stages", "makes 2 stages.*size 3. Name 2, or make its size 2"),
        ({"mesh": {"pp": 1, "dp": 6}}, "stages", "Leave stages out"),
        ({"stages": 3}, "stages", "list of the modules"),
        ({"stages": [2, 4]}, "stages", "list of the modules"),
        ({"stages": ["", "head"]}, "stages", "needs no entry"),
        ({"stages": ["head", "head "]}, "stages", "begins two stages"),
        ({"stages": ["hea?", "head"]}, "stages", "begins two stages"),
        ({"stages": ["blocks.2", "head"]}, "stages", "not a submodule.*Did you mean"),
        ({"stages": ["blocks.?", "head"]}, "stages", "matches blocks.0, blocks.1"),
        ({"stages": ["blocks.1.fc", "head"], "recompute": "blocks.?"}, "stages", "inside blocks.1"),
        ({"stages": ["blocks.1.fc", "head"], "run": {"blocks.1": "ps0"}}, "stages", "runs whole"),
        ({"data": ("pp", "dp")}, "data", "data axis"),
        ({"place": {"head.bias": (("dp", "pp"),)}}, "place", "split a tensor"),
        ({"place": {"head:input": ("pp", None)}}, "place", "split a tensor"),
        ({"microbatches": 0}, "microbatches", "1 or more"),
        ({"stages": None}, "microbatches", "Set stages="),
    ],
)
def test_mistakes_name_their_cause(changes, field, message):
    with pytest.raises(PlanError, match=message) as refusal:
        resolved(PLAN.replace(**changes))
    assert refusal.value.field == field


def test_without_stages_pp_is_an_ordinary_model_axis():
    found = resolved(Plan({"pp": 3, "dp": 2}, place={"head.bias": ("pp",)}))
    assert (found.mesh.stages, found.mesh.within_stage) == (1, ("pp",))
    assert found.placement(PARAMS[-1]) == layout_of(("pp",))


def test_until_a_trace_the_order_of_modules_gives_the_stages():
    found = resolved(PLAN.pin("ids.weight", "replicate").pin("head.bias", "ps0"))
    *on_mesh, served = map(found.placement, PARAMS)
    assert [layout.stages for layout in on_mesh] == [(0,), (0, 2), (), (0,), (1,), (1,)]
    assert (on_mesh[1].spec, served.spec) == (("dp", None), "ps0/cpu")


def test_each_trainers_batch_is_at_least_one_microbatch():
    counts = [resolved(PLAN.replace(microbatches=n)).microbatches for n in (None, 2, 7)]
    assert counts == [12, 3, 7]


def test_only_the_trainers_of_its_stages_hold_a_tensor():
    mesh = Mesh((("dp", 2), ("pp", 3)), ("dp",), staged=True)
    tied, scalar = layout_of(("dp", None)).on([2, 0]), Layout((), (1,))
    held = {tile.holders: tile.shape for tile in tiles((5, 4), tied, mesh)}
    assert held == {("trainer0", "trainer2"): (3, 4), ("trainer3", "trainer5"): (2, 4)}
    assert [scalar.local_shape((), mesh, rank) for rank in range(3)] == [(0,), (), (0,)]
    assert not scalar.is_replicated(mesh)
    assert (tied.only(mesh.model).stages, tied.only(mesh.within_stage).stages) == ((0, 2), ())
    assert pickle.loads(pickle.dumps(tied)) == tied != tied.on([0])
