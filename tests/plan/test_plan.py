"""`Plan` as a value, and the mistakes that it refuses without seeing a model."""

import copy
import pickle
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbdist
from nbdist import Plan, PlanError
from nbdist.plan import Device

MESH = {"dp": 2, "tp": 2}
PINS = [
    "replicate",
    "ps",
    "ps1",
    "rank:1/cuda:2",
    (),
    ("tp",),
    (None, ("dp", "tp")),
    ("ps0", "ps1"),
]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.dictionaries(st.text(max_size=12).filter(lambda s: ":" not in s), st.sampled_from(PINS)))
def test_every_form_of_a_plan_reads_back(place):
    plan = Plan(MESH, place=place, run={"tower": "ps0"}, ps_mode="geo", geo_steps=3)
    if len(place) % 2:
        plan = plan.replace(param_dtype="bf16", recompute=[name + "*" for name in place])
    assert Plan.from_json(plan.to_json()) == plan
    assert eval(plan.to_code(), {"nbdist": nbdist}) == plan
    assert pickle.loads(pickle.dumps(plan)) == plan == copy.deepcopy(plan)


def test_a_plan_is_immutable():
    place = {"w": ["dp", None]}
    plan = Plan(place=place)
    place["w"][0] = None
    assert plan.place == {"w": ("dp", None)}
    with pytest.raises(TypeError, match="immutable"):
        plan.place["b"] = "ps"
    with pytest.raises(AttributeError):
        plan.ps_mode = "async"
    assert list(plan.pin("b", "ps").pin("w", "ps0").place.items()) == [("b", "ps"), ("w", "ps0")]


def test_order_counts_in_equality_and_spelling_does_not():
    assert Plan(MESH) != Plan({"tp": 2, "dp": 2})
    assert Plan(place={"*": "ps", "w": "ps0"}) != Plan(place={"w": "ps0", "*": "ps"})
    assert len({Plan(place={"w": "rank:1"}), Plan(data="dp", place={"w": "trainer1/cpu"})}) == 1


def test_the_batch_is_split_over_dp_unless_told_otherwise():
    assert Plan(MESH).data_axes == Plan().data_axes == ("dp",)
    assert Plan({"tp": 4}).data_axes == Plan(MESH, data=()).data_axes == ()
    assert Plan(MESH, data=["tp", "dp"]).data_axes == ("dp", "tp")


@pytest.mark.parametrize(
    ("text", "device"),
    [
        ("ps0/cuda:0", "ps0/cuda:0"),
        ("ps12", "ps12/cpu"),
        ("trainer1/cpu", "trainer1/cpu"),
        (" Rank:1 / CUDA:3", "trainer1/cuda:3"),
    ],
)
def test_device_strings(text, device):
    assert str(Device.parse(text)) == device


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mesh": {"dp": 0}}, "whole number, 1 or more"),
        ({"mesh": {"dp": 2.0}}, "whole number"),
        ({"mesh": {"dp": True}}, "whole number"),
        ({"mesh": [("dp", 2), ("dp", 2)]}, "named twice"),
        ({"mesh": {"ps0": 2}}, "plain word"),
        ({"mesh": {}}, "no axes"),
        ({"mesh": 4}, "dict or a list of pairs"),
        ({"mesh": MESH, "data": "dpp"}, 'no axis "dpp". Did you mean "dp"'),
        ({"mesh": MESH, "place": {"w": ("TP", None)}}, r'place\["w"\].*Did you mean "tp"'),
        ({"mesh": MESH, "place": {"w": ("tp", ("dp", "tp"))}}, '"tp" is used twice'),
        ({"mesh": MESH, "place": {"w": "tp"}}, r'\("tp", None\) for a matrix'),
        ({"place": {"w": "ps0/gpu:0"}}, "not a device"),
        ({"place": {"w": None}}, "not a placement"),
        ({"place": {"w": (0, None)}}, "must be an axis"),
        ({"place": {"w": ["ps0", "ps0/cpu"]}}, "listed twice"),
        ({"place": {"fc:output": "ps0"}}, "name it in run="),
        ({"run": {"tower": "ps"}}, "not a device"),
        ({"ps_mode": "lazy"}, '"sync", "async", "geo"'),
        ({"ps_staleness": 2}, "async mode only"),
        ({"ps_mode": "geo", "geo_steps": 0}, "geo_steps: 0 must be"),
        ({"param_dtype": "int8"}, 'param_dtype: "int8" must be one of "bfloat16", "float16"'),
        ({"reduce_dtype": 16}, "reduce_dtype: 16 must be one of"),
        ({"recompute": True}, "list of module names"),
        ({"recompute": {"layers.*": True}}, "list of module names"),
        ({"recompute": [""]}, "A name is empty"),
    ],
)
def test_mistakes_name_their_cause(arguments, message):
    with pytest.raises(PlanError, match=message) as refusal:
        Plan(**arguments)
    assert isinstance(refusal.value, ValueError)
    assert pickle.loads(pickle.dumps(refusal.value)).field in arguments


def test_plans_need_neither_torch_nor_matplotlib():
    code = "import nbdist, sys; nbdist.Plan(); nbdist.plot_layout; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "nbdist.plan" in loaded and not {"torch", "matplotlib"} & set(loaded)
