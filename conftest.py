"""How the tests and the tutorials are shared between two processes, and which are left out."""

import pytest

# These start their own workers. The rest use shared clusters, which only one process then needs.
OWN_WORKERS = (
    "notebooks/",
    "tests/comm/",
    "tests/scripts/",
    "tests/test_",
    "tests/ui/test_browser",
)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked as slow")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        own = item.nodeid.startswith(OWN_WORKERS) and "clusters" not in getattr(
            item, "fixturenames", ()
        )
        item.add_marker(pytest.mark.xdist_group("own" if own else "shared"))
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip("slow; run it with --slow"))
