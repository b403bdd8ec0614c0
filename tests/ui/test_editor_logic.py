"""Drafts, the module tree and typed placements: no cluster, and no torch."""

import pytest

from nbdist.plan import ParamInfo, Plan, PlanError, Workers, resolve
from nbdist.ui.editor import pins
from nbdist.ui.editor.draft import PlanDraft
from nbdist.ui.editor.session import Model

SHAPES = {
    **{f"layers.{i}.{n}": s for i in range(3) for n, s in [("w", (4, 4)), ("b", (4,))]},
    "layers.3.w": (2, 4),
    "scale": (),
}
PARAMS = (
    ParamInfo("embed.w", ("embed.w", "head.w"), (9, 4)),
    *(ParamInfo(name, (name,), shape) for name, shape in SHAPES.items()),
)
MODEL = Model(PARAMS, ("", "embed", "head", "layers", *(f"layers.{i}" for i in range(4))))


def pinned(draft):
    resolved = resolve(draft.plan, PARAMS, MODEL.modules, Workers.of(4, 2))
    return {name: pin.spec for name, pin in resolved.pins.items()}


def test_repeated_blocks_fold_into_one_row():
    folded, odd_one = MODEL.rows["layers"].children
    assert (folded.label, odd_one.label) == ("[0-2]", "3")
    assert [copy.id for copy in folded.copies] == ["layers.0", "layers.1", "layers.2"]
    assert MODEL.rows["layers.[0-2].w"].paths == ("layers.0.w", "layers.1.w", "layers.2.w")
    assert MODEL.rows["head.w"].params == MODEL.rows["embed.w"].params
    assert len(MODEL.root.params) == len(PARAMS)


@pytest.mark.parametrize("choice", ["ps1/cpu", "replicate", {"axis": "dp", "dim": 0}])
def test_choosing_for_a_row_pins_all_of_it_and_nothing_else(choice):
    for row in MODEL.rows.values():
        wanted = {param.name for param in row.params if param.shape or isinstance(choice, str)}
        if wanted:
            draft = PlanDraft.of(Plan()).pinned(pins.entries(row, choice, MODEL.names), MODEL.names)
            assert pinned(draft).keys() == wanted, row.id


def test_a_glob_is_written_only_where_it_is_exact():
    def keys(id):
        return list(pins.entries(MODEL.rows[id], "ps", MODEL.names))

    assert (keys(""), keys("layers"), keys("layers.[0-2].b")) == (
        ["*"],
        ["layers.*"],
        ["layers.*.b"],
    )
    assert keys("layers.[0-2].w") == ["layers.0.w", "layers.1.w", "layers.2.w"]


def test_a_new_pin_replaces_those_it_hides_under_any_name():
    draft = PlanDraft.of(Plan(place={"embed.w": "ps0", "layers.0.b": "ps0", "*.w": "ps"}))
    draft = draft.pinned({"head.w": "ps1", "layers.0.*": "replicate"}, MODEL.names)
    assert list(draft.plan.place) == ["*.w", "head.w", "layers.0.*"]


def test_unpinning_one_match_of_a_glob_keeps_the_others():
    draft = PlanDraft.of(Plan(place={"*": "ps0", "layers.*": ("dp", None), "layers.1.w": "ps1"}))
    for name in pinned(draft):
        expected = {other: spec for other, spec in pinned(draft).items() if other != name}
        assert pinned(draft.unpinned([name], MODEL.names)) == expected


def test_mesh_edits_keep_the_trainer_count_and_the_pins():
    draft = PlanDraft.of(Plan()).with_axis(4).pinned({"embed.w": ("tp", "dp")}, MODEL.names)
    assert draft.plan.mesh == {"dp": 2, "tp": 2}
    assert draft.resized("tp", 4, 4, refit=True).plan.mesh == {"dp": 1, "tp": 4}
    assert draft.resized("tp", 3, 4, refit=True).plan.mesh == {"dp": 2, "tp": 3}
    assert draft.renamed("dp", "x", 4).plan == Plan(
        {"x": 2, "tp": 2}, "x", {"embed.w": ("tp", "x")}
    )
    assert draft.renamed("tp", None, 4).plan == Plan({"dp": 4}, place={"embed.w": (None, "dp")})
    with pytest.raises(PlanError, match="already has"):
        draft.renamed("dp", "tp", 4)


def test_edits_carry_over_to_a_plan_that_changed_meanwhile():
    old = Plan(place={"a": "ps0", "b": "ps0"})
    draft = PlanDraft.of(Plan(place={"b": "ps0", "c": "ps1"}, ps_mode="geo"))
    new = Plan({"dp": 4}, place={"a": "ps0", "b": "ps", "d": "ps"})
    assert draft.rebased(old, new).plan == Plan(
        {"dp": 4}, place={"b": "ps", "d": "ps", "c": "ps1"}, ps_mode="geo"
    )


@pytest.mark.parametrize(
    ("text", "pin"),
    [
        ("", None),
        (' "ps0/cpu" ', "ps0/cpu"),
        ('("tp", None)', ("tp", None)),
        ("tp, none", ("tp", None)),
        ("('tp',)", ("tp",)),
        ('(("dp", "tp"), None)', (("dp", "tp"), None)),
        ("(dp, tp), None", (("dp", "tp"), None)),
        ("[ps0, ps1/cuda:0]", ("ps0", "ps1/cuda:0")),
    ],
)
def test_typed_placements(text, pin):
    assert pins.parse(text) == pin
    assert pin is None or pins.parse(pins.show(pin)) == pin


def test_recomputing_writes_a_glob_and_spells_it_out_to_free_one_block():
    blocks = ("", "layers", *(f"layers.{i}{part}" for i in range(3) for part in ("", ".fc")))
    params = tuple(ParamInfo(f"layers.{i}.fc.w", (), (2,)) for i in range(3))
    keys = pins.recompute_keys(Model(params, blocks).rows["layers.[0-2]"], blocks)
    one = PlanDraft.of(Plan(recompute="layers.1"))
    every = one.recomputing(keys, True, blocks)
    assert every.plan.recompute == ("layers.*",)
    assert every.recomputing(["layers.1"], False, blocks).plan.recompute == ("layers.0", "layers.2")
    assert every.recomputing(keys, False, blocks).plan == Plan()
    elsewhere = Plan(recompute=["layers.1", "head"])
    assert every.rebased(one.plan, elsewhere).plan.recompute == ("head", "layers.*")


def test_a_draft_tells_proposed_entries_from_the_users():
    def users(draft):
        return dict(draft.without_proposed().place)

    preset = PlanDraft.of(Plan(place={"layers.*.w": ("dp", None), "scale": "ps0"}))
    draft = PlanDraft.of(Plan()).pinned({"scale": "ps0"}, MODEL.names).proposing(preset)
    for edited in draft, draft.unpinned(["layers.1.w"], MODEL.names), draft.renamed("dp", "x", 4):
        assert users(edited) == {"scale": "ps0"} != edited.place
    assert len(users(draft.pinned({"layers.*.w": ("dp", None)}, MODEL.names))) == 2
