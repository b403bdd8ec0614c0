"""What a background cell does reaches the user, whichever page is open."""

import contextlib

from tests.support.kernel import Kernel


def gated(flag, code):
    return (
        f"%%distributed --background\nimport os, time; print('early')\n"
        f"while not os.path.exists('{flag}'): time.sleep(0.01)\n{code}"
    )


@contextlib.contextmanager
def reloaded(kernel: Kernel):
    """A page that is loaded anew is a new session to the kernel."""
    session = kernel.client.session
    before, session.session = session.session, "another page"
    try:
        yield
    finally:
        session.session = before


def test_an_unseen_failure_shows_in_the_status_and_once_in_the_next_cell(kernel, tmp_path):
    cell = kernel.run(gated(flag := tmp_path / "go", "assert rank == 0, '<b>oh'"))
    flag.touch()
    kernel.until(lambda: "AssertionError" in cell.text)
    told = "failed in the background: trainer1 raised AssertionError: <b>oh."
    kernel.until(lambda: told in kernel.run("%dist_status").text)
    assert "&lt;b&gt;oh" in kernel.run("%dist_status").displays[0]["text/html"]
    assert told in kernel.run("1").text
    assert kernel.run("1").text == "1\n"
    assert kernel.value("len(c.unseen_failures)") == 1
    assert "AssertionError" in kernel.fail("%dist_wait").error
    assert "failed" not in kernel.run("%dist_status").text


def test_another_distributed_cell_tells_of_it_and_ends_its_showing(kernel):
    kernel.run(
        "import time\nrun = c.run('1 / 0', background=True)\nwhile not run.done: time.sleep(0.01)"
    )
    assert kernel.run("%%distributed\npass").text.count("ZeroDivisionError") == 1
    assert kernel.value("c.unseen_failures") == []


def test_output_goes_on_under_the_first_cell_of_a_reloaded_page(kernel, tmp_path):
    first = kernel.run(gated(flag := tmp_path / "go", "print('late'); assert rank == 0"))
    kernel.until(lambda: first.text.count("early") and "1] early" in first.text)
    assert kernel.run("pass").text == ""
    with reloaded(kernel):
        second = kernel.run("pass")
        assert "is running in the background" in second.text and "] early" in second.text
        assert kernel.run("pass").text == ""
        flag.touch()
        kernel.until(lambda: all("AssertionError" in cell.text for cell in (first, second)))
        assert "] late" in second.text
