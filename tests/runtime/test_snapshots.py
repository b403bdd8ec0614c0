import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from nbdist.runtime import snapshots
from nbdist.runtime.snapshots import Snapshot


@pytest.fixture
def readers():
    yield []
    snapshots.set_idle(False)


def snapshot_of(readers):
    return Snapshot(lambda: readers.append(threading.current_thread()) or len(readers), 0)


def borrowed():
    with snapshots.borrow_tensors() as found:
        return found


def test_a_side_thread_reads_only_while_the_main_thread_is_idle(readers):
    snapshot = snapshot_of(readers)
    with ThreadPoolExecutor(1) as side:
        for _ in range(3):
            snapshot.publish()
        assert (side.submit(snapshot.value).result(), side.submit(borrowed).result()) == (1, False)
        snapshots.set_idle(True)
        assert (side.submit(snapshot.value).result(), side.submit(borrowed).result()) == (2, True)
    snapshots.set_idle(False)
    snapshot.publish()  # the first step of a cell always reads
    assert len(readers) == 3


def test_a_thread_that_trains_is_the_only_reader_until_it_ends(readers):
    snapshot = snapshot_of(readers)
    snapshots.set_idle(True)
    with ThreadPoolExecutor(1) as trainer:
        trainer.submit(snapshot.publish).result()
        assert (snapshot.value(), borrowed()) == (1, False)
    assert (snapshot.value(), borrowed()) == (2, True)
    assert readers[0] is not readers[1] is threading.main_thread()
