"""Distributed cells feel like local ones."""

import re

import pytest


def test_workers_are_separate_persistent_processes(kernel):
    kernel.run(
        "%%distributed --on *\nimport os\nmine = (worker_name, rank, world_size, str(device))"
    )
    assert kernel.value("c.gather('mine', on='*')") == {
        "trainer0": ("trainer0", 0, 2, "cpu"),
        "trainer1": ("trainer1", 1, 2, "cpu"),
        "ps0": ("ps0", None, 2, "cpu"),
    }
    pids = kernel.value("c.gather('os.getpid()', on='*')")
    assert pids == kernel.value("c.pids")
    assert len({*pids.values(), kernel.pid}) == 4
    variables = "[os.environ[v] for v in ('RANK', 'LOCAL_RANK', 'WORLD_SIZE')]"
    assert kernel.value(f"c.gather({variables!r})")["trainer1"] == ["1", "1", "2"]


@pytest.mark.parametrize(
    ("magic", "label"),
    [
        ("%%distributed", "trainer0-1"),
        ('%%distributed --on "ps*"', "ps0"),
        ("%%distributed --on [1, ps0]", "trainer1, ps0"),
        ("%%rank [1]", "trainer1"),
        ("%%rank[0-1]", "trainer0-1"),
    ],
)
def test_selectors_choose_workers_and_identical_lines_merge(kernel, magic, label):
    assert kernel.run(f"{magic}\nprint('here')").text == f"[{label}] here\n"


def test_an_unknown_worker_is_refused(kernel):
    assert "No worker matches 'trainer2'" in kernel.fail("%%rank [0,2]\nprint('ran')").error


def test_output_streams_while_the_cell_runs(kernel, tmp_path):
    flag = tmp_path / "go"
    cell = kernel.send(
        f"%%distributed\nimport os, time\nprint('early', rank)\n"
        f"while not os.path.exists('{flag}'): time.sleep(0.01)"
    )
    kernel.until(lambda: "[trainer0] early 0" in cell.text and "[trainer1] early 1" in cell.text)
    flag.touch()
    assert kernel.finish(cell).error is None


def test_output_of_c_code_and_children_is_captured(kernel):
    cell = kernel.run(
        "%%rank [0]\nimport ctypes, os, subprocess\nprint('python')\n"
        "ctypes.CDLL(None).printf(b'from C\\n')\nsubprocess.run(['echo', 'child'])\n"
        "os.write(2, b'bad \\xff byte');"
    )
    lines = ["python", "from C", "child", "bad \ufffd byte"]
    assert cell.text.splitlines() == [f"[trainer0] {line}" for line in lines]
    assert cell.contents("stream")[-1]["name"] == "stderr"


def test_the_last_expression_html_and_figures_show(kernel):
    assert kernel.run("%%distributed\n6 * 7").text == "[trainer0-1] 42\n"
    assert kernel.run("%%distributed\n6 * 7;").text == ""
    cell = kernel.run("%%distributed\nfrom IPython.display import HTML\nHTML('<b>hi</b>')")
    assert [bundle["text/html"] for bundle in cell.displays] == ["<b>hi</b>"]
    cell = kernel.run("%%rank [1]\nimport matplotlib.pyplot as plt\nplt.plot([1, 2]);")
    assert ["image/png" in bundle for bundle in cell.displays] == [True]


def test_text_progress_bars_redraw_one_line(kernel):
    cell = kernel.run(
        "%%rank [0]\nimport time, tqdm\nfor _ in tqdm.tqdm(range(10)): time.sleep(0.1)"
    )
    assert cell.text.count("\n") == 1
    assert "\r[trainer0] 100%" in cell.text


@pytest.mark.parametrize(
    "loop",
    [
        "for _ in tqdm(range(3)): pass",
        "for _ in tqdm(range(3)): time.sleep(0.3)",
        "for _ in tqdm(range(3)):\n    for _ in tqdm(range(5), leave=False): time.sleep(0.11)",
    ],
    ids=["quick", "slow", "nested"],
)
def test_a_bar_between_two_prints_is_left_once_and_finished(kernel, loop):
    start = "%%rank [1]\nimport time\nfrom tqdm import tqdm\nprint('before')"
    before, bar, after = kernel.run(f"{start}\n{loop}\nprint('after')").shown
    assert (before, after) == ("[trainer1] before", "[trainer1] after")
    assert re.fullmatch(r"\[trainer1\] 100%\|.*\| 3/3 \[[^[]*\]", bar)


def test_widgets_reach_the_front_end_and_hear_from_it(kernel):
    cell = kernel.run("%%rank [0]\nimport tqdm.auto\nfor _ in tqdm.auto.tqdm(range(3)): pass")
    (bundle,) = cell.displays
    opened = {content["comm_id"] for content in cell.contents("comm_open")}
    assert bundle["application/vnd.jupyter.widget-view+json"]["model_id"] in opened
    assert {"value": 3.0} in [c["data"].get("state") for c in cell.contents("comm_msg")]

    kernel.run("%%rank [0]\nimport ipywidgets\nslider = ipywidgets.IntSlider()")
    update = {"method": "update", "state": {"value": 7}}
    content = {"comm_id": kernel.value("c.pull('slider.model_id')"), "data": update}
    kernel.client.shell_channel.send(kernel.client.session.msg("comm_msg", content))
    kernel.until(lambda: kernel.value("c.pull('slider.value')") == 7)


def test_a_flood_is_bounded_on_screen_and_whole_in_the_log(kernel):
    cell = kernel.run("%%distributed\nfor i in range(100_000): print('flood', rank, i)")
    assert len(cell.text) < 200_000
    assert len(cell.messages) < 500
    assert "%dist_log" in cell.text
    assert " 99999\n" in cell.text
    assert kernel.value("c.log(1).count('flood 1 ')") == 100_000
    assert kernel.run("%dist_log --on 0 -n 1").text.splitlines()[1] == "flood 0 99999"


def test_magics_shell_commands_and_await_work(kernel):
    kernel.run("word = 'spoken'; amount = 5")
    cell = kernel.run(
        "%%distributed\nimport asyncio\n%time timed = amount + 1\n!echo {word} $rank\n"
        "await asyncio.sleep(0, timed)"
    )
    assert "Wall time" in cell.text
    assert "[trainer1] spoken 1" in cell.text
    assert "[trainer0-1] 6\n" in cell.text or "[trainer1] 6\n" in cell.text  # as they keep pace
    assert "1 / 0" in kernel.fail("%%distributed\n%%time\n1 / 0").error


def test_input_uses_the_notebooks_prompt(kernel):
    cell = kernel.run("%%distributed\nsaid = input('name? ')", answers=["a", "b"])
    expected = {p[1:9]: answer for p, answer in zip(cell.prompts, "ab", strict=True)}
    assert sorted(cell.prompts) == ["[trainer0] name? ", "[trainer1] name? "]
    assert kernel.value("c.gather('said')") == expected


def test_breakpoint_stops_one_worker_while_its_peer_waits(kernel):
    cell = kernel.run(
        "%%distributed\nsecret = 20 + rank\nif rank == 1: breakpoint()\ndist.barrier()",
        answers=["p secret * 2", "c"],
    )
    assert [prompt.split()[0] for prompt in cell.prompts] == ["[trainer1]"] * 2
    assert "[trainer1] 42" in cell.text


@pytest.mark.parametrize("who", ["rank == 1", "True"])
def test_quitting_the_debugger_ends_the_cell_as_quietly_as_a_local_one(kernel, who):
    code = f"%%distributed\nimport pdb\nif {who}: pdb.set_trace()\ndist.barrier(); print(6 * 7)"
    cell = kernel.fail(code, answers=["q"])
    assert (cell.reply["ename"], cell.error, cell.contents("error")) == ("BdbQuit", "", [])
    assert len(cell.prompts) == 1
    assert not re.search(r"\] 42|Quit|Traceback|Interrupt", cell.text)
    kernel.run("%%distributed\ndist.barrier()")


def test_a_debugger_that_opens_while_another_is_quitting_is_not_shown(kernel):
    code = """%%distributed
import pdb, time
time.sleep(1 - rank)
try:
    pdb.set_trace()
    dist.barrier()
finally:
    time.sleep(2 * rank)
"""
    assert len(kernel.fail(code, answers=["q"]).prompts) == 1


def test_an_endless_flood_can_be_stopped(kernel):
    cell = kernel.send(
        "%%distributed\nimport time\nwhile True: print('x\\n' * 9999); time.sleep(0.001)"
    )
    kernel.until(lambda: "too much output" in cell.text)
    kernel.interrupt()
    assert kernel.finish(cell).reply["ename"] == "KeyboardInterrupt"
    assert len(cell.text) < 200_000


def test_post_mortem_opens_on_the_worker_that_failed(kernel):
    kernel.fail("%%distributed\ndef f(depth): assert depth != 11\nf(10 + rank)\ndist.barrier()")
    cell = kernel.run("%dist_debug", answers=["p depth", "q"])
    assert cell.text.endswith("[trainer1] 11\n")
    assert "trainer0 raised no exception" in kernel.fail("%dist_debug --on 0").error
    kernel.run("%%distributed\ndist.barrier()")


def test_post_mortem_after_a_deadlock_opens_no_older_exception(kernel):
    kernel.fail("%%distributed\n1 / 0")
    assert "Deadlock" in kernel.fail("%%distributed\nif rank: dist.barrier()").error
    for magic in "%dist_debug", "%dist_debug --on 0":
        cell = kernel.fail(magic, answers=["q"])
        assert "ended in a deadlock" in cell.error and not cell.prompts


def test_tab_lists_a_name_once_though_the_notebook_has_it_too(kernel):
    kernel.run("import os; on_both = os")
    kernel.run("%%distributed\nimport os; on_both = os")
    for typed, rest in [("on_bot", "h"), ("on_both.getcwd", "b"), ("x = os.path.basen", "ame")]:
        cell = f"%%distributed\n{typed}"
        assert kernel.complete(cell).count(cell + rest) == 1


def test_shift_tab_shows_help_for_the_workers_names(kernel):
    kernel.run("def helped(): 'in the notebook'\ndef unsent(): 'only here'")
    kernel.run(
        "%%distributed\ndef helped(x, scale=rank): 'on a worker'\nlayer = torch.nn.Linear(4, 6)\n"
        "descent = torch.optim.SGD(layer.parameters())\n"
        "job = nbdist.distribute(layer, descent, nbdist.presets.zero3(layer))"
    )
    for code, expected in {
        "%%rank [1]\nhelped(": ["On trainer1", "helped(x, scale=1)", "on a worker"],
        "helped(": ["in the notebook"],
        "%%distributed\nunsent(": ["only here"],
        "%%distributed\nlayer(": ["layer(input", "affine"],
        "%%distributed\ny = layer.weight": ["[6, 4]"],  # printing it would wait for a gather
        "%%distributed\nlayer.weight.data": ["Type:"],
        "%%distributed\njob.apply(": ["job.apply(plan", "Move to"],
        "%%distributed\ndist.all_reduce(": ["async_op"],
    }.items():
        text = kernel.inspect(code)
        assert text and all(part in text for part in expected), (code, text)
    assert kernel.inspect("%%distributed\nlayer.nothing") is None
    kernel.run("%%distributed\njob.close(); del layer, descent, job")


def test_tab_completes_the_workers_names(kernel):
    kernel.run("%%distributed\nonly_on_workers = torch.ones(1)")
    for typed, rest in [("x = only_on_w", "orkers"), ("only_on_workers.unsq", "ueeze")]:
        assert f"%%distributed\n{typed}{rest}" in kernel.complete(f"%%distributed\n{typed}")
    assert kernel.complete("only_on_w") == []


def test_background_output_and_failure_stay_under_their_cell(kernel, tmp_path):
    flag = tmp_path / "go"
    cell = kernel.run(
        f"%%distributed --background\nimport os, time\n"
        f"while not os.path.exists('{flag}'): time.sleep(0.01)\nprint('late')\nassert rank == 0"
    )
    other = kernel.fail(f"open('{flag}', 'w').close()\n%dist_wait")
    assert "trainer1 raised AssertionError" in other.error
    assert other.text == ""
    assert "[trainer0-1] late" in cell.text
    assert "assert rank == 0" in cell.text
    kernel.run("%dist_wait")


def test_a_busy_worker_refuses_cells_unless_they_queue(kernel):
    kernel.run("%%distributed --background\nimport time; order = [1]\nwhile True: time.sleep(0.01)")
    error = kernel.fail("%%rank [1]\norder.append('refused')").error
    assert all(part in error for part in ("import time; order", "%dist_wait", "%dist_interrupt"))
    kernel.run("%%distributed --on ps0\npass")
    kernel.run("%%distributed --background --queue\norder.append(2)")
    kernel.run("c.running[0].interrupt()")
    kernel.run("%%distributed --queue\norder.append(3)")
    assert kernel.value("c.pull('order')") == [1, 2, 3]


def test_status_shows_the_current_line_while_a_cell_runs(kernel):
    kernel.run(
        "%%distributed --background\nimport time\n"
        "if rank == 0: time.sleep(600)  # <b>\ndist.barrier()"
    )
    kernel.until(lambda: "waits in barrier" in kernel.run("%dist_status").text)
    cell = kernel.run("%dist_status")
    rows = {line.split()[0]: line for line in cell.text.splitlines()}
    pid = kernel.value("c.pids['trainer0']")
    assert re.search(rf"trainer +cpu +{pid} +\d+ MiB +running .*line 2: if rank", rows["trainer0"])
    assert "line 3: dist.barrier()" in rows["trainer1"]
    assert re.search("server .* idle", rows["ps0"])
    assert "&lt;b&gt;" in cell.displays[0]["text/html"]


def test_dist_mode_sends_plain_cells(kernel):
    kernel.run("%dist_mode --enable")
    assert kernel.run("place = worker_name\nprint('sent')").text == "[trainer0-1] sent\n"
    assert kernel.run("%%local\n%time print('place' in globals())").text.startswith("False")
    assert kernel.fail("%%local\n1 / 0").contents("error")[0]["ename"] == "ZeroDivisionError"
    kernel.run("%dist_mode --disable")
    assert kernel.run("print('kept')").text == "kept\n"


def test_every_magic_has_help(kernel):
    names = kernel.value(
        "[n for kind in get_ipython().magics_manager.registry['DistributedMagics'].magics.values()"
        " for n in kind]"
    )
    assert {"dist_init", "distributed", "rank", "dist_push", "dist_pull", "sync"} <= set(names)
    for name in names:
        (page,) = kernel.run(f"{name}?" if name != "rank" else "%%rank?").reply["payload"]
        assert "<no docstring>" not in page["data"]["text/plain"]
    kernel.run("%sync")


def test_a_second_init_keeps_the_cluster(kernel):
    kernel.run("%%distributed\nprecious = 1")
    assert "Variables are kept" in kernel.run("%dist_init -n 2 --ps 1 --device cpu").text
    assert "%dist_shutdown" in kernel.fail("%dist_init -n 3").error
    assert kernel.value("nbdist.current().pull('precious')") == 1
