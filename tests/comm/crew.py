"""Plain worker processes that run functions on request, with no Jupyter in between."""

import importlib
import multiprocessing
import os
import signal
import threading
import traceback
from multiprocessing.connection import wait

import cloudpickle

from nbdist import comm
from nbdist.plan import Workers
from nbdist.runtime import snapshots

DEADLINE = 170


class Failed:
    def __init__(self, error):
        self.type, self.text = type(error).__name__, str(error)
        self.traceback = "".join(traceback.format_exception(error))

    def __repr__(self):
        return self.traceback


def _answer(connection, interruptible):
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            return
        try:
            try:
                if interruptible:
                    signal.signal(signal.SIGINT, signal.default_int_handler)
                function, args = cloudpickle.loads(request)
                if interruptible:
                    snapshots.set_idle(False)
                    comm.begin_cell()
                result = function(*args)
            finally:
                if interruptible:
                    signal.signal(signal.SIGINT, signal.SIG_IGN)
                    snapshots.set_idle(True)
        except BaseException as error:
            result = Failed(error)
        connection.send_bytes(cloudpickle.dumps(result))


def _main(name, workers, folder, epoch, backend, main, side):
    import torch
    import torch.distributed as dist

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    store = dist.FileStore(os.path.join(folder, "store"))
    os.environ["NBDIST_BACKEND"] = "gloo" if backend == "gloo" else ""
    host = f"host of {name}" if backend == "hosts" and name == "trainer1" else "the host"
    if host != "the host":
        os.makedirs(folder := os.path.join(folder, name), exist_ok=True)
    comm.start(name, workers, store, "cpu", private_dir=folder, epoch=epoch, host=host)
    threading.Thread(target=_answer, args=(side, False), daemon=True).start()
    _answer(main, True)


def _recover(epoch, replaced):
    comm.recover(epoch, replaced)


def _abort():
    comm.abort()


def _wait_state():
    return comm.wait_state()


def _press_stop():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def _flag(name):
    return importlib.import_module("tests.comm.models").kept.get(name)


class Crew:
    """``backend`` is "channel", "gloo", or "hosts": as if trainer1 were on another host."""

    def __init__(self, trainers, servers, folder, backend="channel"):
        self.backend = backend
        self.workers = Workers.of(trainers, servers)
        self.trainers = list(self.workers.names[:trainers])
        self.folder, self.epoch = str(folder), 0
        self.processes, self.main, self.side = {}, {}, {}
        for name in self.workers.names:
            self.spawn(name)

    def spawn(self, name, epoch=0):
        context = multiprocessing.get_context("spawn")
        (self.main[name], main), (self.side[name], side) = context.Pipe(), context.Pipe()
        args = (name, self.workers, self.folder, epoch, self.backend, main, side)
        self.processes[name] = context.Process(target=_main, args=args, daemon=True)
        self.processes[name].start()

    def begin(self, function, *args, on=None):
        for name in on or self.trainers:
            self.main[name].send_bytes(cloudpickle.dumps((function, args)))

    def results(self, on=None):
        return [self._read(self.main[name]) for name in on or self.trainers]

    def run(self, function, *args, on=None):
        """Results in worker order; any failure fails the test."""
        results = self.attempt(function, *args, on=on)
        assert not any(isinstance(result, Failed) for result in results), results
        return results

    def attempt(self, function, *args, on=None):
        """Like a cell: the first failure releases the others, and then all recover."""
        self.begin(function, *args, on=on)
        names = list(on or self.trainers)
        left, results = {self.main[name]: name for name in names}, {}
        while left:
            ready = wait(left, DEADLINE)
            assert ready, f"{list(left.values())} did not answer"
            for connection in ready:
                results[left.pop(connection)] = result = self._read(connection)
                if isinstance(result, Failed):
                    self.abort()
        if any(isinstance(result, Failed) for result in results.values()):
            self.recover()
        return [results[name] for name in names]

    def ask(self, function, *args, on=None):
        for name in on or self.trainers:
            self.side[name].send_bytes(cloudpickle.dumps((function, args)))
        return [self._read(self.side[name]) for name in on or self.trainers]

    def await_flag(self, flag):
        """Return once every trainer's running request has set ``models.kept[flag]``."""
        while not all(self.ask(_flag, flag)):
            for early in wait([self.main[name] for name in self.trainers], 0.01):
                raise AssertionError(self._read(early))

    def wait_states(self):
        return dict(zip(self.trainers, self.ask(_wait_state), strict=True))

    def interrupt(self):
        self.ask(_press_stop)
        self.abort()

    def abort(self):
        self.ask(_abort, on=[name for name, one in self.processes.items() if one.is_alive()])

    def recover(self, replaced=()):
        self.epoch += 1
        self.begin(_recover, self.epoch, replaced, on=self.workers.names)
        results = self.results(self.workers.names)
        assert results == [None] * len(results), results

    def close(self):
        for connection in self.main.values():
            connection.close()
        for process in self.processes.values():
            process.join(3)
            process.kill()

    @staticmethod
    def _read(connection):
        assert connection.poll(DEADLINE), "a worker did not answer"
        return cloudpickle.loads(connection.recv_bytes())
