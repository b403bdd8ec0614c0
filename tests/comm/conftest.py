import sys

import cloudpickle
import pytest

from tests.comm.crew import Crew


@pytest.fixture(scope="session")
def shared_crew(tmp_path_factory):
    crew = Crew(3, 1, tmp_path_factory.mktemp("crew"))
    yield crew
    crew.close()


@pytest.fixture
def crew(shared_crew, request):
    """Three trainers and a server."""
    cloudpickle.register_pickle_by_value(sys.modules[request.module.__name__])
    return shared_crew
