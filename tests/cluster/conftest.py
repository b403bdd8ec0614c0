import pytest

from tests.support.kernel import Kernel


@pytest.fixture(scope="package")
def shared_kernel():
    with Kernel() as kernel:
        kernel.run("%dist_init -n 2 --ps 1 --device cpu\nc = nbdist.current()")
        yield kernel


@pytest.fixture
def kernel(shared_kernel):
    """A notebook whose cluster ``c`` has two trainers and a server. Variables last."""
    yield shared_kernel
    if shared_kernel.busy:  # the test has failed
        shared_kernel.interrupt()
    shared_kernel.run("%dist_mode --disable\n%dist_interrupt\n%dist_restart")
    shared_kernel.finish(shared_kernel.send("%dist_wait"))
