"""The manual runs, links to what exists, and covers every public name."""

import re
from pathlib import Path

import pytest

import nbdist
from tests.support.kernel import Kernel

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
# A fragment that can't run by itself is fenced as "py".
EXAMPLES = {
    page: cells
    for page, text in PAGES.items()
    if (cells := re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
}


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    with Kernel(cwd=tmp_path_factory.mktemp("docs")) as kernel:
        yield kernel


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(reader, page):
    """Each page starts with a cluster of two trainers and a server."""
    reader.run("%reset -f\nimport nbdist, torch\n%dist_init -n 2 --ps 1")
    try:
        for cell in EXAMPLES[page]:
            reader.run(cell)
    finally:
        reader.run("%dist_interrupt\nnbdist.current().run('nbdist.job.close_all()')")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", PAGES[page])
    assert [
        target for target in targets if not (ROOT / page).parent.joinpath(target).exists()
    ] == []


@pytest.mark.parametrize("name", nbdist.__all__)
def test_a_public_name_is_documented(name):
    assert getattr(nbdist, name).__doc__
    assert any(re.search(rf"\b{name}\b", text) for text in PAGES.values())
