import sys

import cloudpickle
import pytest

from tests.comm.crew import Crew


@pytest.fixture(scope="session")
def crews(tmp_path_factory):
    started = {}

    def get(backend):
        if backend not in started:
            started[backend] = Crew(3, 1, tmp_path_factory.mktemp("crew"), backend)
        return started[backend]

    yield get
    for crew in started.values():
        crew.close()


@pytest.fixture
def crew(crews, request):
    """Three trainers and a server."""
    cloudpickle.register_pickle_by_value(sys.modules[request.module.__name__])
    return crews("channel")


@pytest.fixture(params=["channel", "gloo", "hosts"])
def each_crew(crews, request):
    """The same on each backend for CPU tensors: see `Crew`. NCCL's turn is in tests/gpu."""
    cloudpickle.register_pickle_by_value(sys.modules[request.module.__name__])
    return crews(request.param)
