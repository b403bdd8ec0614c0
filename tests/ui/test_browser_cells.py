"""What distributed cells leave on the page of a real JupyterLab."""

import re

import pytest
from playwright.sync_api import expect

from tests.ui.lab import Lab, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

CELLS = [
    "%load_ext nbdist\n%dist_init -n 2 --device cpu\nimport nbdist\nc = nbdist.current()",
    "%%distributed\nimport os, time\nfrom tqdm import tqdm\nprint('before')\n"
    "for _ in tqdm(range(2), 'epoch'):\n"
    "    for _ in tqdm(range(6), 'batch', leave=False): time.sleep(0.1); dist.barrier()\n"
    "print('after')",
    "%%distributed\nfrom tests.cluster.stragglers import build, train\n"
    "build('zero3'); train(5, 'data')",
    "%dist_profile",
    "%%distributed --background\nprint('started')\n"
    "while not os.path.exists('go'): time.sleep(0.05)\nprint('unseen'); assert rank == 0, 'crash'",
    "%dist_status",
    "pass",
]


def test_bars_a_profile_and_a_failure_after_a_reload(tmp_path):
    with Lab(tmp_path, CELLS) as lab:

        def output(index, **options):
            return lab.run_cell(index, **options).locator(".jp-OutputArea")

        lab.run_cell(0)
        bars = output(1)
        expect(bars).to_contain_text("after")
        lines = [line for line in bars.inner_text().splitlines() if "trainer0" in line]
        assert [re.sub(r"^\S+ |\|.*", "", line) for line in lines] == [
            "before", "epoch: 100%", "after",
        ]  # fmt: skip

        lab.run_cell(2)
        profile = output(3)
        expect(profile).to_contain_text("trainer1 holds the others up")
        late = profile.locator("tbody tr").nth(1)
        data, wait = (late.locator(f"[title={p}]").bounding_box() for p in ("data", "wait"))
        assert data["width"] > wait["width"]

        expect(output(4)).to_contain_text("started")
        lab.command("docmanager:save")
        lab.page.reload()
        lab.wait_for_kernel()
        (tmp_path / "work" / "go").touch()
        until(lambda: lab.value("len(c.unseen_failures)"), "the failure")
        status = output(5, shows_traceback=True)
        expect(status).to_contain_text("unseen")
        expect(status.locator("table + p")).to_contain_text("trainer1 raised AssertionError: crash")
        expect(output(6)).to_contain_text("failed in the background")
        lab.page.set_viewport_size({"width": 1200, "height": 1900})
        lab.page.screenshot(path=tmp_path / "cells.png")
