import time
from concurrent.futures import ThreadPoolExecutor

from nbdist import runtime


def test_threads_get_one_instance_until_it_is_discarded():
    class Slow(list):
        def __init__(self):
            time.sleep(0.02)

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(runtime.state, [Slow] * 4)
    assert all(one is first for one in others)
    runtime.discard(Slow)
    assert runtime.state(Slow) is not first
    runtime.discard(Slow)
