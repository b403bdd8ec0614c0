"""The pool of buffers that messages travel in."""

from nbdist.ps.transports.buffers import Buffer, Pool


def test_taking_a_buffer_costs_the_same_however_many_are_busy():
    looks = []

    class Memory(list):
        def __getitem__(self, index):
            looks.append(index)
            return super().__getitem__(index)

    pool = Pool(lambda size: Buffer(Memory([0]), 0))
    taken = [pool.take(10) for _ in range(1000)]
    assert len(set(taken)) == 1000 and len(looks) < 50 * 1000
    for buffer in taken:
        buffer.memory[0] = 0
    again = {pool.take(10) for _ in range(900)}
    assert len(again) == 900 and len(again - set(taken)) < 5
