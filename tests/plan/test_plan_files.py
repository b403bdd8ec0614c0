"""Plan files, as nbdist writes them and as people save them."""

import json
from pathlib import Path

import pytest

from nbdist import Plan, PlanError

FIXTURE = Path(__file__).with_name("plan_format_1.json")
TEXT = FIXTURE.read_text()
PLAN = Plan(
    mesh={"dp": 2, "tp": 2},
    data="dp",
    place={
        "fc1.weight": ("tp", None),
        "blocks.*.weight": (("dp", "tp"), None),
        "norm.*": "replicate",
        "embed.weight": "ps0/cpu",
        "head.*": "ps",
        "users": ("ps0", "ps1/cuda:0"),
        "blocks.0:output": ("dp", None, None),
    },
    run={"tower": "ps1/cuda:0"},
    ps_mode="async",
    ps_staleness=4,
    ps_balance="round_robin",
    ps_min_block=4096,
)


def respelled(*changes):
    text = TEXT
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    return text.encode()


def test_version_1_is_read_and_written():
    assert Plan.load(FIXTURE) == PLAN
    assert PLAN.to_json() == TEXT


FIXTURE_2 = FIXTURE.with_name("plan_format_2.json")
PLAN_2 = Plan(
    mesh={"dp": 4},
    place={"*.weight": ("dp", None)},
    param_dtype="bfloat16",
    reduce_dtype="float32",
    recompute=["blocks.*", "head"],
)


def test_version_2_is_read_and_written():
    assert Plan.load(FIXTURE_2) == PLAN_2
    assert PLAN_2.to_json() == FIXTURE_2.read_text()


@pytest.mark.parametrize(
    "option", [{"param_dtype": "half"}, {"reduce_dtype": "torch.BF16 "}, {"recompute": " tower"}]
)
def test_any_new_option_makes_version_2_and_may_be_typed_into_version_1(option):
    plan = PLAN.replace(**option)
    assert plan != PLAN
    assert json.loads(plan.to_json())["version"] == 2
    assert Plan.from_json(plan.to_json()) == plan
    assert Plan.from_json(json.dumps(json.loads(TEXT) | option)) == plan


SAVED = {
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": respelled(("\n", "\r\n")),
    "cr": respelled(("\n", "\r")),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "one line, keys sorted": json.dumps(json.loads(TEXT), sort_keys=True).encode(),
    "no-break spaces": respelled(("  ", "\u00a0\u00a0")),
    "stray spaces": respelled(
        ('"fc1.weight"', '" fc1.weight "'), ("ps0/cpu", "ps0 / cpu"), ('"tp"', '"tp "'),
        ('"place"', '"place "'), (":output", " : output"),
    ),
    "letter case": respelled(
        ("replicate", "Replicate"), ("ps0/cpu", "PS0/CPU"), ("async", "ASYNC"), ('"ps"', '"PS"'),
        ("mesh", "Mesh"), (":output", ":Output"), ("null", "None"), ("round_robin", "Round-Robin"),
    ),
    "whole numbers with a point": respelled((": 1,", ": 1.0,"), ("2]", "2.0]")),
    "objects for pairs": respelled(('[["dp", 2], ["tp", 2]]', '{"dp": 2, "tp": 2}')),
}  # fmt: skip


@pytest.mark.parametrize("how", SAVED)
def test_a_file_loads_the_same_however_it_was_saved(how, tmp_path):
    (path := tmp_path / "plan.json").write_bytes(SAVED[how])
    assert Plan.load(path) == PLAN


MISTAKES = {
    "line 1[56].*comma after the last": respelled(('"ps1/cuda:0"]\n', '"ps1/cuda:0"],\n')),
    "line 4.*comments": respelled(('  "data"', '  // "data"')),
    "line 4.*double quotes": respelled(('"data"', "'data'")),
    "line 6.*square brackets": respelled(('["tp", null]', '("tp", null)')),
    "ends too soon": TEXT[:-3].encode(),
    "Line 8 is not utf-8": TEXT.replace("norm", "nörm").encode("cp1252"),
    'no "plaec". Did you mean "place"': respelled(('"place"', '"plaec"')),
    '"data" is given twice': respelled(('"data": "dp"', '"data": "dp", "Data": "tp"')),
    r'place\["norm.\*"\].*Did you mean "replicate"': respelled(("replicate", "replicat")),
    "version 4.*Upgrade": respelled(('"version": 1', '"version": 4')),
    "is a JSON object": b"[1, 2]",
    "is empty": b" \n",
    "nested over": b"[" * 1_000_000,
    "too large": b" " * 5_000_000,
    "too many digits": b'{"geo_steps": ' + b"9" * 10_000 + b"}",
}  # fmt: skip


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_gets_its_file_and_its_line_or_key(message, tmp_path):
    (path := tmp_path / "plan.json").write_bytes(MISTAKES[message])
    with pytest.raises(PlanError, match=f"plan.json: .*{message}"):
        Plan.load(path)


def test_names_that_look_like_syntax_are_left_alone():
    plan = Plan(place={'None [[[[[[[[[[[[[[[[[[ "\u00a0\\ é': "ps"})
    assert Plan.from_json(plan.to_json()) == plan
    assert Plan.from_json(json.dumps(json.loads(plan.to_json()), ensure_ascii=False)) == plan


def test_a_failed_save_leaves_no_litter(tmp_path):
    PLAN.save(tmp_path / "plan.json")
    (tmp_path / "folder").mkdir()
    with pytest.raises(OSError, match="folder"):
        PLAN.save(tmp_path / "folder")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder", "plan.json"]
    assert Plan.load(tmp_path / "plan.json") == PLAN
