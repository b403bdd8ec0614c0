"""The widgets in real JupyterLab and Notebook 7, while a job trains.

The tests share one notebook and one run. Each starts from the plain plan, and ends by checking
that every loss so far is that of a run without edits. The last few end the run, the cluster and
the kernel, in that order.
"""

import json
import os
import re

import pytest
from playwright.sync_api import expect

import nbdist
from nbdist import Plan
from tests.ui.lab import Lab, clipped, drag, row, until
from tests.ui.training import ODD_NAME

pytestmark = pytest.mark.timeout(400)

CELLS = [
    "%load_ext nbdist\n%dist_init -n 2 --ps 1 --device cpu\nimport nbdist\nc = nbdist.current()",
    "%%distributed --background\nfrom tests.ui import training\n"
    "training.start()\ntraining.train(10**6, pause=0.15)",
    "editor = nbdist.PlacementEditor()\neditor",
    "view = nbdist.TrafficView()\nview",
    "import os, time\nwhile not os.path.exists('go'):\n    time.sleep(0.1)",
    "%dist_wait",
    "%%distributed\nimport os\ntraining.start()\n"
    "while not training.any_trainer(os.path.exists('stop')):\n    training.train(1, 0.1 * rank)\n"
    "training.job.log(loss=float('nan'))",
    "import torch\nfrom tests.ui import training\nbatch = (torch.zeros(4096, 8),)\n"
    "explorer = nbdist.PlacementEditor(training.Net(), batch, workers=4)\nexplorer",
]
SHOTS = os.environ.get("WIDGET_SHOTS")
"""A folder for screenshots of the states that scripts/screenshot.py does not reach."""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab"), CELLS) as lab:
        for index in range(4):
            lab.run_cell(index)
        yield lab


@pytest.fixture
def editor(lab):
    lab.run("editor.immediate = False; editor.load(nbdist.Plan()); editor.apply()")
    widget = lab.page.locator(".jp-CodeCell").nth(2).locator(".nb-editor")
    expect(widget.locator(".nb-summary")).to_contain_text("This plan")
    yield widget
    assert not [error for error in lab.errors if "blob:" in error]


def shoot(widget, name):
    if SHOTS:
        widget.screenshot(path=f"{SHOTS}/{name}.png")


def picture(lab, cell):
    return lab.page.locator(".jp-CodeCell").nth(cell).locator(".nb-stand-in img")


def in_force(lab):
    return Plan.from_json(lab.value("c.plan().to_json()"))


def held(lab):
    """The bytes of parameters that each worker really holds."""
    return lab.value("{d.split('/')[0]: m['parameter'] for d, m in c.traffic().memory.items()}")


def apply(editor, button="Apply"):
    editor.get_by_role("button", name=button, exact=True).click()
    expect(editor.locator(".nb-summary")).to_contain_text("This plan")
    expect(editor.locator(".nb-status")).to_contain_text("in force since step")


def placement(editor, name):
    return row(editor, name).get_by_role("combobox")


def assert_losses_are_unedited(lab):
    until(lambda: lab.value("c.job_info().step > c.job_info().since_step + 2"), "more steps")
    setup = "from tests.ui.training import unedited_losses; seen = c.logs()['loss'][1][:-1]"
    seen, expected = lab.run(setup, "(seen, unedited_losses(len(seen)))")
    assert seen == pytest.approx(expected, abs=1e-9)


def test_drag_a_tensor_to_a_server_apply_and_undo(lab, editor):
    server = editor.locator('[data-drop="ps0/cpu"]')
    drag(lab.page, row(editor, "fc1.weight").locator(".nb-label"), server)
    expect(placement(editor, "fc1.weight")).to_have_class("nb-pinned")
    expect(server).to_contain_text("[0:16, 0:8]")
    expect(editor.locator(".nb-summary")).to_contain_text("The move itself")
    assert in_force(lab) == Plan() and not held(lab).get("ps0")

    apply(editor)
    assert in_force(lab) == Plan(place={"fc1.weight": "ps0/cpu"})
    assert held(lab)["ps0"] == 16 * 8 * 8
    assert_losses_are_unedited(lab)

    editor.get_by_role("button", name="Undo").click()
    until(lambda: in_force(lab) == Plan(), "the undo")
    until(lambda: not held(lab).get("ps0"), "the server to let go")
    assert_losses_are_unedited(lab)


def test_change_the_mesh_and_see_a_pins_partners_inferred(lab, editor):
    editor.get_by_role("button", name="Add axis").click()
    expect(editor.get_by_label("Size of axis dp")).to_have_value("1")
    placement(editor, "fc1.weight").select_option("rows over tp")
    partner = placement(editor, "fc2.weight")
    expect(partner.locator("option").first).to_have_text("(None, tp)")
    expect(partner).to_have_class("nb-inferred")
    row(editor, "fc2.weight").locator(".nb-label").click()
    expect(editor.locator(".nb-why")).to_contain_text("fc1.weight")
    expect(editor.locator(".nb-tile b")).to_have_text(["trainer0", "trainer1"])

    apply(editor)
    assert in_force(lab) == Plan({"dp": 1, "tp": 2}, place={"fc1.weight": ("tp", None)})
    assert lab.value("c.gather('training.job.placements')['trainer1']['fc2.weight']") == (
        None,
        "tp",
    )
    assert_losses_are_unedited(lab)


def test_an_invalid_edit_is_explained_and_cannot_be_applied(lab, editor):
    row(editor, "fc1.weight").locator(".nb-label").click()
    expect(editor.locator(".nb-title")).to_have_text("fc1.weight")
    editor.get_by_label("Pin", exact=True).fill("(dp,)")
    lab.page.keyboard.press("Enter")
    expect(editor.locator('[data-id="fc1.weight"] + .nb-error')).to_contain_text("has 2 dims")
    expect(editor.get_by_role("button", name="Apply")).to_be_disabled()
    editor.get_by_role("button", name="Discard").click()
    editor.get_by_label("Size of axis dp").fill("3")
    lab.page.keyboard.press("Enter")
    expect(editor.locator(".nb-toolbar + .nb-error")).to_contain_text("needs 3 trainers")
    assert in_force(lab) == Plan()


def test_by_keyboard_with_each_edit_applied_at_once(lab, editor):
    editor.get_by_label("Apply each edit").press("Space")
    editor.get_by_label("Search names").fill("blocks weight")
    expect(editor.locator(".nb-row:not(.nb-head, .nb-module)")).to_have_count(1)
    editor.locator('.nb-row[tabindex="0"]').press("End")
    expect(editor.locator(".nb-title")).to_have_text("blocks.[0-2].fc.weight")
    editor.locator('[data-drop="ps0/cpu"]').press("Enter")
    until(lambda: in_force(lab) == Plan(place={"blocks.*.fc.weight": "ps0"}), "the edit")
    assert held(lab)["ps0"] == 3 * 8 * 8 * 8
    row(editor, "blocks.[0-2].fc.weight").press("Delete")
    until(lambda: in_force(lab) == Plan(), "the unpinning")
    editor.get_by_label("Search names").fill("")
    assert_losses_are_unedited(lab)


def test_code_and_files(lab, editor):
    plan = Plan(place={ODD_NAME: "ps0", "fc2.*": ("dp", None)})
    file = {"name": "p.json", "mimeType": "text/plain", "buffer": plan.to_json().encode("utf-16")}
    editor.locator('input[type="file"]').set_input_files(file)
    expect(placement(editor, ODD_NAME)).to_have_class("nb-pinned")
    expect(row(editor, ODD_NAME).locator(".nb-label")).to_have_text(ODD_NAME)
    editor.get_by_role("button", name="Plan: 2 entries").click()
    editor.get_by_label("Name or glob").fill("blocks.*.bias")
    editor.get_by_label("Its placement").fill("ps")
    lab.page.keyboard.press("Enter")
    editor.get_by_role("button", name="Plan: 3 entries").click()
    plan = plan.pin("blocks.*.bias", "ps")
    editor.get_by_role("button", name="Copy as code").click()
    assert (
        eval(
            until(lambda: lab.page.evaluate("navigator.clipboard.readText()"), "the copy"),
            {"nbdist": nbdist},
        )
        == plan
    )
    with lab.page.expect_download() as download:
        editor.get_by_role("button", name="Save JSON").click()
    assert Plan.load(download.value.path()) == plan


def test_drag_a_cut_while_the_job_trains(lab, editor):
    editor.get_by_label("Number of stages").fill("2")
    lab.page.keyboard.press("Enter")
    head = editor.locator('.nb-band[data-stage="1"]')
    expect(head.locator(".nb-band-time")).to_contain_text("s")
    editor.get_by_label("microbatches").fill("2")
    lab.page.keyboard.press("Enter")
    lab.run("editor.cut(1, 'blocks.1')")
    expect(editor.locator('.nb-band + [data-begins="blocks.1"]')).to_be_visible()
    expect(row(editor, ODD_NAME)).to_contain_text("stage 1")
    apply(editor)
    first_stage = (16 * 8 + 16 + 8 * 16 + 8 + 8 * 8 + 8) * 8
    until(lambda: held(lab)["trainer0"] == first_stage, "the first stage to hold only its own")

    head.hover()
    lab.page.mouse.down()
    box = row(editor, "fc2").bounding_box()
    lab.page.mouse.move(box["x"] + 80, box["y"] + 3, steps=4)
    expect(row(editor, "fc2")).to_have_attribute("data-cut-here", "")
    shoot(editor, "cutting")
    lab.page.mouse.up()
    expect(head).to_contain_text("from fc2")
    expect(head).to_contain_text("slowest")
    apply(editor)
    assert in_force(lab) == Plan({"pp": 2, "dp": 1}, stages=["fc2"], microbatches=2)
    until(lambda: held(lab)["trainer0"] == (16 * 8 + 16) * 8, "the layers to move")
    assert_losses_are_unedited(lab)

    head.press("ArrowUp")
    expect(editor.locator(".nb-refused + .nb-error")).to_contain_text("tage 0")
    expect(editor.get_by_role("button", name="Apply")).to_be_disabled()
    shoot(editor, "refused")
    for name in "fc2", "blocks":
        lab.page.keyboard.press("ArrowDown")
        expect(head.locator(".nb-cut")).to_have_text(f"from {name}")
    row(editor, "blocks.0").press("f")


def test_without_subshells_a_foreground_cell_gets_a_pointer_to_background(lab, editor):
    lab.kernel("context.session.kernel.commsOverSubshells = 'disabled'")
    lab.run_cell(4, wait=False)
    try:
        placement(editor, "fc2.bias").select_option("ps0/cpu")
        expect(editor.locator(".nb-held")).to_contain_text("--background")
        shoot(editor, "held")
    finally:
        (lab.folder / "work" / "go").touch()
    expect(placement(editor, "fc2.bias")).to_have_class("nb-pinned")
    expect(editor.locator(".nb-held")).to_have_count(0)


def test_the_editor_says_that_it_is_tracing_and_then_shows_the_costs(lab, editor):
    lab.run("tracing = editor._session.predictions._process._lock; tracing.acquire()")
    try:
        explorer = lab.run_cell(7).locator(".nb-editor")
        explorer.get_by_role("button", name="Add axis").click()
        placement(explorer, "fc1.weight").select_option("rows over tp")
        expect(placement(explorer, "fc1.weight")).to_have_class("nb-pinned")
        expect(explorer.locator(".nb-tracing")).to_contain_text("Tracing")
        shoot(explorer, "tracing")
    finally:
        lab.run("tracing.release()")
    expect(explorer.get_by_label("Parts of the peak")).to_contain_text("activation")
    expect(explorer.locator('[data-total="activations"] .nb-traffic')).to_contain_text("iB")
    row(explorer, "fc2").locator(".nb-twist").click()
    expect(row(explorer, "fc2")).to_contain_text("follows fc1.weight")
    explorer.get_by_label("Hardware").select_option("t4")
    expect(explorer.get_by_label("Peak memory")).to_contain_text("fits in 15 GiB")
    explorer.get_by_label("Memory limit per device").fill("1MiB")
    lab.page.keyboard.press("Enter")
    expect(explorer.get_by_label("Peak memory")).to_contain_text("does not fit in 1 MiB")
    shoot(explorer, "over")
    explorer.get_by_label("Memory limit per device").fill("")
    lab.page.keyboard.press("Enter")
    explorer.get_by_role("button", name="Suggest").click()
    expect(explorer.locator(".nb-content > .nb-note")).to_contain_text("your pin on fc1.weight")

    explorer.get_by_label("reduce_dtype").select_option("bfloat16")
    precision = explorer.get_by_role("group", name="Precision")
    expect(precision.locator(".nb-in-use")).to_have_text("changes results")
    row(explorer, "blocks.[0-2]").locator(".nb-label").click()
    explorer.get_by_label("Recompute its activations").check()
    expect(row(explorer, "blocks.[0-2]")).to_contain_text("recomputed")
    assert lab.value("(explorer.plan.reduce_dtype, explorer.plan.recompute)") == (
        "bfloat16",
        ("blocks.*",),
    )

    explorer.get_by_label("Preset").select_option("two_d")
    expect(placement(explorer, "fc1.weight").locator("option").first).to_have_text("(tp+dp, None)")
    lab.page.set_viewport_size({"width": 640, "height": 1300})
    try:
        until(lambda: not clipped(explorer), "nothing to be clipped")
        row(explorer, "blocks.[0-2]").press("f")
        for name in "0", "0.fc", "1.fc", "2.fc":
            row(explorer, f"blocks.{name}").press("ArrowRight")
        table = explorer.locator(".nb-tree")
        assert table.evaluate(
            "(el) => { el.scrollTop = 0; return el.scrollHeight > el.clientHeight }"
        )
        frame, total = table.bounding_box(), explorer.locator('[data-total="total"]').bounding_box()
        assert total["y"] + total["height"] <= frame["y"] + frame["height"] + 1
        shoot(explorer, "narrow")
    finally:
        lab.page.set_viewport_size({"width": 1400, "height": 1300})

    lab.errors.clear()
    lab.run("explorer.close()")
    expect(picture(lab, 7)).to_be_visible()
    shoot(lab.page.locator(".jp-CodeCell").nth(7), "closed")
    assert not lab.errors


def test_a_widget_that_has_stopped_hearing_or_fails_to_draw_says_so(lab, editor):
    lab.run("editor._session._one_sync.acquire()")
    try:
        expect(editor.locator(".nb-status")).to_have_text("out of date")
        expect(editor.locator(".nb-silent")).to_be_visible()
        shoot(editor, "silent")
    finally:
        lab.run("editor._session._one_sync.release()")
    expect(editor.locator(".nb-status")).to_contain_text("in force")

    lab.run("whole = editor.tree; editor.tree = {'children': [None]}")
    expect(editor.locator(".nb-error")).to_contain_text("failed to draw")
    lab.run("editor.tree = whole")
    expect(editor.locator(".nb-summary")).to_be_visible()
    lab.errors.clear()


def test_the_traffic_view_is_live_and_filters(lab, editor):
    lab.run("editor.place('fc2.bias', 'ps0'); editor.apply()")
    view = lab.page.locator(".nb-traffic-view")
    expect(view.locator(".nb-scope")).not_to_have_text(view.locator(".nb-scope").inner_text())
    expect(view.get_by_role("region", name="loss").locator(".nb-mark").first).to_be_attached()
    view.get_by_label("Kind").select_option("parameter")
    expect(view.locator(".nb-legend").first).to_have_text("parameter")
    view.get_by_label("Kind").select_option("")
    for width in 900, 1400:
        lab.page.set_viewport_size({"width": width, "height": 1300})
        until(lambda: not clipped(view) + clipped(editor), f"nothing to be clipped at {width} px")


def test_a_reload_keeps_the_draft_and_the_saved_notebook_has_pictures(lab, editor):
    placement(editor, "fc2.weight").select_option("rows over dp")
    expect(placement(editor, "fc2.weight")).to_have_class("nb-pinned")
    for cell in 2, 3:
        assert any("image/png" in output["data"] for output in lab.saved_outputs(cell))
        expect(picture(lab, cell)).to_be_hidden()
    lab.page.reload()
    lab.wait_for_kernel()
    expect(placement(editor, "fc2.weight")).to_have_class("nb-pinned")
    expect(lab.page.locator(".nb-traffic-view .nb-curve").first).to_be_attached()
    apply(editor)
    assert in_force(lab) == Plan(place={"fc2.weight": ("dp", None)})
    assert_losses_are_unedited(lab)

    def picture_is_current():
        code = "from nbdist.ui.saved_picture import png"
        return lab.saved_outputs(2)[1]["data"]["image/png"] == lab.run(code, "png(editor.figure())")

    until(lambda: lab.value("not editor._picture.is_due(*editor._pictured())"), "the drawing")
    until(picture_is_current, "the reloaded page to take the new picture")


def test_notebook_7(lab, editor):
    lab.saved_outputs(2)
    lab.open("notebooks")
    placement(editor, "fc1.bias").select_option("ps0/cpu")
    apply(editor)
    assert held(lab)["ps0"] == 16 * 8


def test_clicks_work_during_dist_wait_and_a_foreground_cell_whose_run_is_shown_alone(lab, editor):
    lab.saved_outputs(2)
    lab.open("doc/tree")
    view = lab.page.locator(".nb-traffic-view")
    edits = view.locator(".nb-edits")

    def edit_while_busy(cell, name):
        placement(editor, name).select_option("ps0/cpu")
        expect(placement(editor, name)).to_have_class("nb-pinned")
        apply(editor)
        expect(edits).to_contain_text(f"{name} → ps0/cpu.")
        expect(cell.locator(".jp-InputPrompt")).to_have_text("[*]:")

    on_subshell = "return [...context.session.kernel._comms.values()].filter((c) => c.subshellId)"
    until(lambda: lab.kernel(f"{on_subshell}.length") == 2, "the widgets to reach a subshell")
    cell = lab.run_cell(5, wait=False)
    edit_while_busy(cell, "fc1.bias")
    lab.command("notebook:interrupt-kernel")
    expect(cell.locator(".jp-InputPrompt")).not_to_have_text("[*]:")
    until(lambda: not lab.value("len(c.running)"), "the interrupt")

    cell = lab.run_cell(6, wait=False)
    try:
        expect(edits).to_have_count(0)
        expect(placement(editor, "fc1.bias")).to_have_class("nb-inferred")
        edit_while_busy(cell, "fc2.bias")
        expect(view.locator(".nb-times b")).to_have_text(["trainer0", "trainer1"])
    finally:
        (lab.folder / "work" / "stop").touch()
    loss = view.get_by_role("region", name="loss")
    expect(loss).to_contain_text("now NaN")
    expect(loss.locator(".nb-not-finite text")).to_have_text("NaN")
    expect(loss.locator(".nb-mark")).to_have_count(1)
    shoot(view, "nan")


def test_an_unseen_failure_shows_in_both_widgets_until_it_is_raised(lab, editor):
    lab.run("c.run('raise ValueError(\"<b>lost</b>\")', background=True)")
    failures = lab.page.locator(".nb-failure")
    expect(failures).to_contain_text(["ValueError: <b>lost</b>"] * 2)
    shoot(lab.page.locator(".nb-traffic-view"), "failure")
    lab.run("import contextlib\nwith contextlib.suppress(nbdist.WorkerError): c.wait()")
    expect(failures).to_have_count(0)


def test_a_dead_worker_and_a_stopped_cluster_are_reported(lab, editor):
    lab.run("import os; os.kill(c.pids['ps0'], 9)")
    for widget in editor, lab.page.locator(".nb-traffic-view"):
        expect(widget.locator(".nb-error")).to_contain_text("ps0")
    lab.run("%dist_shutdown")
    expect(editor.locator(".nb-error")).to_contain_text("No cluster is running")
    remote = [url for url in lab.requests if not url.removeprefix("blob:").startswith(lab.url)]
    assert not remote, json.dumps(remote)


def test_after_a_restart_they_are_disconnected_and_a_reopened_notebook_shows_pictures(lab):
    def assert_only_pictures_show():
        for index in 2, 3:
            cell = lab.page.locator(".jp-CodeCell").nth(index)
            expect(picture(lab, index)).to_be_visible()
            expect(cell.get_by_text(re.compile("Loading widget|model not found"))).to_be_hidden()
            expect(cell.get_by_text("the widget is not running here")).to_be_visible()

    lab.kernel("await context.restartKernel()")
    expect(lab.page.locator(".nb-widget .nb-status")).to_have_text(["disconnected"] * 2)
    expect(lab.page.locator(".nb-widget .nb-error")).to_contain_text(["kernel has restarted"] * 2)
    shoot(lab.page.locator(".nb-editor"), "disconnected")
    lab.saved_outputs(2)
    lab.open("doc/tree")
    expect(lab.page.get_by_text("model not found").first).to_be_attached()
    assert_only_pictures_show()
    for index in 2, 3:
        shoot(lab.page.locator(".jp-CodeCell").nth(index), f"reopened{index}")

    lab.kernel("await context.shutdown(); jupyterapp.shell.currentWidget.dispose()")
    lab.command("docmanager:open", path="demo.ipynb", kernelPreference={"shouldStart": False})
    expect(lab.page.get_by_text(re.compile("Loading widget|model not")).first).to_be_attached()
    assert lab.kernel("return context.session") is None
    assert_only_pictures_show()
