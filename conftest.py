"""How the tests and the tutorials are shared between two processes, and which are left out."""

import os

import pytest

# One process runs the tests that use the shared clusters, so that each starts once. It also takes
# these, which share workers of their own. The other process runs the rest.
WITH_SHARED = ("tests/cluster/", "tests/gpu/")

# Each of these starts a browser, a training framework or a compiler, or trains a pretrained model.
SLOW = ("notebooks/08-", "tests/compile/", "tests/integrations/", "tests/ui/test_browser")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked as slow")
    parser.addoption(
        "--backend",
        choices=["channel", "gloo", "nccl"],
        default=os.environ.get("NBDIST_BACKEND") or "channel",
        help="what the shared clusters' trainers must talk by; nccl puts them on GPUs",
    )
    parser.addoption(
        "--must-run", action="store_true", help="fail if a path that is named has no passing test"
    )


def pytest_configure(config):
    settings = {"gloo": {"NBDIST_BACKEND": "gloo"}, "nccl": {"NBDIST_SHARED_GPU_NCCL": "1"}}
    os.environ.update(settings.get(config.getoption("--backend"), {}))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        fixtures = getattr(item, "fixturenames", ())
        shared = "cluster_cache" in fixtures or item.nodeid.startswith(WITH_SHARED)
        item.add_marker(pytest.mark.xdist_group(name="shared" if shared else "own"))
        if item.nodeid.startswith(SLOW):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip("slow; run it with --slow"))


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session):
    """Tests that skip for want of a GPU or a program must not look like a success in CI."""
    config = session.config
    if not config.getoption("--must-run") or hasattr(config, "workerinput"):
        return
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    passed = [config.rootpath / report.fspath for report in terminal.stats.get("passed", [])]
    for argument in config.args:
        named = config.invocation_params.dir / argument.partition("::")[0]
        if not any(path.is_relative_to(named) for path in passed):
            terminal.write_line(f"\nNo test passed in {argument}.", red=True)
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
