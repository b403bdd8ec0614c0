"""Photograph the widgets in real JupyterLab, while a small language model trains.

python -m scripts.screenshot           # the manual's pictures, into docs/images
python -m scripts.screenshot FOLDER    # also both themes at 640 and 1,400 px, into FOLDER
"""

import sys
import tempfile
from itertools import product
from pathlib import Path

from playwright.sync_api import expect

from tests.ui.lab import Lab, clipped, drag, row, until

SETUP = """
%load_ext nbdist
%dist_init -n 4 --ps 2
import nbdist, torch, inspect, argparse
from torch import nn
from torch.nn import functional as F

text = torch.tensor(list(inspect.getsource(argparse).encode()))

class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mix = nn.Conv1d(width, width, 4, groups=width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        mixed = self.mix(F.pad(self.norm(x).mT, (3, 0))).mT
        return x + self.down(F.gelu(self.up(mixed)))

class Net(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(4)))
        self.head = nn.Linear(width, 256)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))
"""
TRAIN = """%%distributed --background
model = Net().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
job = nbdist.distribute(model, optimizer)
for step in range(10_000):
    starts = torch.randint(len(text) - 17, (4, 1))
    tokens = text[starts + torch.arange(17)].to(device)
    loss = F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
    loss.backward(); optimizer.step(); optimizer.zero_grad()
    job.log(loss=loss)
"""


def edit(lab):
    """Apply one edit, and leave a second in draft; returns the two widgets."""

    def train_until(step):
        until(lambda: lab.value("nbdist.current().job_info().step") >= step, f"step {step}")

    lab.run_cell(0)
    lab.run_cell(1)
    editor = lab.run_cell(2).locator(".nb-editor")
    view = lab.run_cell(3).locator(".nb-traffic-view")
    train_until(30)
    drag(
        lab.page, row(editor, "embed").locator(".nb-label"), editor.locator('[data-drop="ps0/cpu"]')
    )
    drag(lab.page, row(editor, "head").locator(".nb-label"), editor.locator('[data-drop="ps"]'))
    expect(row(editor, "head").get_by_role("combobox")).to_have_class("nb-pinned")
    editor.get_by_role("button", name="Apply").click()
    expect(editor.locator(".nb-summary")).to_contain_text("This plan")
    train_until(lab.value("nbdist.current().job_info().step") + 40)
    lab.run("%dist_interrupt")
    editor.get_by_role("button", name="Add axis").click()
    expect(editor.get_by_label("Size of axis tp")).to_have_value("2")
    weight = row(editor, "blocks.[0-3].up.weight")
    weight.get_by_role("combobox").select_option("rows over tp")
    editor.get_by_role("button", name="Split dim 1 over dp").click()
    expect(editor.locator(".nb-tile")).to_have_count(4)
    expect(editor.locator(".nb-summary")).to_contain_text("The move itself")
    expect(view.locator(".nb-status")).to_have_text("idle")
    return {"editor": editor, "traffic-view": view}


def move_a_cut(lab, editor):
    """Put an unbalanced pipeline in force, and draft a better cut."""
    lab.run("editor.load(nbdist.Plan({'pp': 2, 'dp': 2}, stages=['blocks.0'])); editor.apply()")
    row(editor, "blocks.2").locator(".nb-label").click()
    head = editor.locator('.nb-band[data-stage="1"]')
    for name in "blocks.1", "blocks.2":
        head.press("ArrowDown")
        expect(head).to_contain_text(f"from {name}")
    expect(editor.locator(".nb-summary")).to_contain_text("The move itself")


def shoot(lab, widget, path, width):
    lab.page.set_viewport_size({"width": width, "height": 1500})
    lab.page.mouse.move(0, 0)
    lab.page.evaluate("document.activeElement.blur()")
    lab.page.wait_for_timeout(700)
    widget.screenshot(path=path)
    print(path.name, *(f"\n  clipped: {text}" for text in clipped(widget)))


def main(review=None):
    def photograph(widgets):
        for name, widget in widgets.items():
            shoot(lab, widget, Path(__file__).parents[1] / f"docs/images/{name}.png", 1200)
        for theme in ("Dark", "Light") if review else ():
            lab.set_theme(theme)
            for (name, widget), width in product(widgets.items(), (640, 1400)):
                shoot(lab, widget, Path(review, f"{name}-{theme.lower()}-{width}.png"), width)

    cells = [SETUP, TRAIN, "editor = nbdist.PlacementEditor()\neditor", "nbdist.TrafficView()"]
    with tempfile.TemporaryDirectory() as folder, Lab(folder, cells, scale=1.5) as lab:
        widgets = edit(lab)
        photograph(widgets)
        move_a_cut(lab, widgets["editor"])
        photograph({"stages": widgets["editor"]})


if __name__ == "__main__":
    main(*sys.argv[1:])
