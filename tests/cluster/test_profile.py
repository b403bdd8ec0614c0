"""Where time goes. Delays are planted, so that load can only add to what must be found."""

import time

import pytest
import torch
from matplotlib.figure import Figure
from torch import nn

import nbdist
from nbdist.traffic.profile import Profile
from tests.cluster.stragglers import DELAY, build, train

PHASES = ["data", "forward", "backward", "update"]


@pytest.mark.parametrize("kind", ["replicated", "zero3", "tp", "served", "ddp", "fsdp"])
def test_a_delay_shows_in_its_phase_and_as_the_others_wait(cluster, kind):
    cluster.call(build, kind)
    for phase in PHASES if kind in ("zero3", "ddp") else ["data"]:
        cluster.reset_traffic()
        began = time.perf_counter()
        cluster.call(train, 4, phase)
        whole = time.perf_counter() - began
        profile = cluster.profile(steps=3)
        late, other = profile.seconds["trainer1"], profile.seconds["trainer0"]
        assert list(late) == [*PHASES, "wait"] and profile.steps == 3 and not profile.notes
        assert late[phase] >= DELAY and max(PHASES, key=late.get) == phase, profile
        assert other["wait"] > DELAY / 2, profile
        assert all(0 < 3 * sum(one.values()) < whole for one in (late, other))
        assert profile.slowest == "trainer1"
        assert "trainer1 holds the others up" in profile.verdict and phase in profile.verdict
        waited = cluster.traffic().by("dst", value="wait")["trainer0"]
        assert 1.5 * DELAY < waited < whole, (phase, waited)


def test_a_running_cell_gives_its_next_steps_without_its_pauses(cluster):
    cluster.call(build, "zero3")
    cluster.run(
        "from tests.cluster.stragglers import train\nphase, going = None, True\n"
        "while going: train(1, phase)",
        background=True,
    )
    cluster.push(phase="backward")
    cluster.at_boundary(time.sleep, 1)
    step = cluster.job_info().step
    profile = cluster.profile(steps=2)
    assert cluster.job_info().step >= step + 2
    assert profile.seconds["trainer1"]["backward"] >= DELAY and cluster.running
    cluster.push(going=False)
    cluster.wait()
    everything = cluster.recent_profile(1000)
    assert everything.steps > 2
    steps = cluster.ask("nbdist.runtime.step_timer:report", 1000)["trainer0"].steps
    assert max(one.get("data", 0) for one in steps) < 1


def test_only_the_latest_cell_that_trained_counts_and_a_bare_loop_says_what_it_lacks(cluster):
    def bare():
        model = nn.Linear(2, 2)
        optimizers = [torch.optim.SGD([one], 0.1) for one in model.parameters()]
        for _ in range(3):
            time.sleep(DELAY)
            model(torch.ones(2)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()

    cluster.call(build, "replicated")
    cluster.call(train, 5)
    cluster.call(bare, on=1)
    cluster.run("pass")
    profile = cluster.profile(steps=10)
    assert list(profile.seconds) == ["trainer1"] and profile.steps == 3
    assert profile.seconds["trainer1"]["forward"] >= DELAY
    assert "data time is counted as forward" in repr(profile)


def test_a_cell_that_does_not_step_times_out_and_bad_counts_are_refused(cluster):
    for steps in 0, 1.5, 10**6:
        with pytest.raises(ValueError, match="from 1 to 1,000"):
            cluster.profile(steps)
    cluster.run("import time; time.sleep(600)", background=True)
    with pytest.raises(TimeoutError, match="trainer0-1 finished no optimizer step"):
        cluster.profile(timeout=0.2)


def test_the_magic_shows_a_table(kernel):
    kernel.run(
        "%%distributed\nfrom tests.cluster.stragglers import build, train\n"
        "build('ddp'); train(3, 'data')"
    )
    (bundle,) = kernel.run("%dist_profile -n 2").displays
    assert all("over 2 steps" in bundle[kind] for kind in ("text/plain", "text/html"))
    assert "trainer1 holds the others up" in bundle["text/html"]


def test_transfers_have_names_in_torch_profiler(cluster):
    def names(kind):
        build(kind)
        train(2)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as seen:
            train(1)
        return {event.name for event in seen.events() if event.name.startswith("nbdist::")}

    for kind, expected in {
        "zero3": ["all_gather (parameter)", "all_gather.wait (", "reduce_scatter (grad", "agree ("],
        "tp": ["all_reduce (activation)"],
        "served": ["ps.call ("],
    }.items():
        found = cluster.call(names, kind)["trainer0"]
        for start in expected:
            assert any(name.startswith(f"nbdist::{start}") for name in found), (start, found)


def times(data, wait):
    return {"data": data, "forward": 0.1, "backward": 0.2, "update": 0.05, "wait": wait}


@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [
        (times(0, 0.3), times(0.3, 0), "trainer1 holds the others up: it works 300 ms a step"),
        (times(0.01, 0.2), times(0, 0.21), "No trainer holds"),
        (times(0.3, 0), times(0, 0), "trainer0 is the slowest, but the others don't wait"),
    ],
)
def test_the_verdict_and_the_plot(first, second, verdict):
    profile = Profile({"trainer0": first, "trainer1": second}, 5)
    assert isinstance(profile, nbdist.Profile) and profile.verdict.startswith(verdict)
    profile.plot(ax := Figure().subplots())
    drawn = {bars.get_label(): [bar.get_width() for bar in bars] for bars in ax.containers}
    assert drawn == {key: pytest.approx([1e3 * first[key], 1e3 * second[key]]) for key in first}
