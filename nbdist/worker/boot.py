"""A worker's life: join the other workers, report to the notebook, serve it, and exit."""

import atexit
import builtins
import faulthandler
import gc
import getpass
import json
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import zmq

from nbdist.rpc.zmq_link import ZmqLink
from nbdist.runtime import step_timer
from nbdist.worker import failures, introspection, requests, streams, tasks
from nbdist.worker.messages import Settings, log_path
from nbdist.worker.parts import this_worker

if TYPE_CHECKING:
    import torch.distributed as dist


class Worker:
    """Ties the link, the task loop and the shell together.

    Its standard output and error must already go to the files that `log_path` names.
    """

    def __init__(self, settings: Settings) -> None:
        from nbdist.worker import shell

        self.settings = settings
        self.link = ZmqLink(zmq.DEALER, self._receive, self._tick)
        paths = {name: log_path(settings.folder, settings.name, name) for name in streams.STREAMS}
        self.streams = streams.Streams(paths, self.link.send)
        self.tasks = tasks.Tasks(self.link.send, self.streams)
        self.shell = shell.create(self.streams.publish, settings.folder)
        this_worker().tasks, this_worker().shell = self.tasks, self.shell
        self._next_look = 0.0
        self._posted = ThreadPoolExecutor(1, "nbdist-post")

    @property
    def socket(self) -> "zmq.Socket[bytes]":
        """The link's socket, for options that must be set before `serve`."""
        return self.link.socket

    def join(self, store: "dist.Store", **network: Any) -> None:
        """Meet the other workers through ``store``. ``network`` goes to `nbdist.comm.start`."""
        import torch

        import nbdist.job  # its recovery hook must run on every trainer, with or without a job
        from nbdist import comm, ps
        from nbdist._torch import timing
        from nbdist.plan import Workers
        from nbdist.worker import spawning

        settings = self.settings
        workers = Workers(tuple(settings.trainers), tuple(settings.servers), settings.gpu_count)
        device = torch.device(workers.devices[settings.name].device)
        if device.type == "cuda" and settings.gpus is not None:
            device = torch.device("cuda", settings.gpus.index(device.index))
        world = comm.start(
            settings.name, workers, store, device, private_dir=settings.folder,
            epoch=settings.epoch, secret=settings.secret.encode(), gpus=settings.gpus, **network,
        )  # fmt: skip
        ps.start_server()
        comm.boundary.watch(self.tasks.at_boundary)
        if world.rank is not None:
            (timer := step_timer.timer()).start(on_gpu=device.type == "cuda")
            timing.around_backward(timer.backward_begins, timer.backward_ends)
        spawning.install(settings.folder)
        self.shell.user_ns.update(
            torch=torch, dist=torch.distributed, nbdist=nbdist, rank=world.rank,
            world_size=len(settings.trainers), device=device, worker_name=settings.name,
        )  # fmt: skip

    def serve(self) -> None:
        """Take requests until the notebook says to leave."""
        import pdb

        self.streams.keep_order()
        builtins.input = self.tasks.prompt
        getpass.getpass = lambda prompt="Password: ", stream=None: self.tasks.prompt(prompt, True)
        sys.breakpointhook = pdb.set_trace = introspection.set_trace
        self.socket.connect(self.settings.endpoint)
        self.link.send(("ready", self.settings.name, os.getpid(), self.streams.skip()))
        self.link.start()
        self.tasks.serve()

    def _receive(self, message: tuple[Any, ...], sender: bytes | None) -> None:
        kind, id, function, args = message
        if kind == "task":
            self.tasks.submit(tasks.Task(id, function, args, function is requests.run_cell))
        elif kind == "control":
            self._answer(id, partial(function, self.tasks, *args))
        elif kind == "post":
            self._posted.submit(self._answer, id, partial(function, *args))
        else:
            work = (id, partial(function, *args))
            threading.Thread(target=self._answer, args=work, name="nbdist-ask", daemon=True).start()

    def _answer(self, id: int, work: Any) -> None:
        try:
            value, failure = work(), None
        except BaseException as error:
            value, failure = None, failures.describe(error)
        tasks.reply(self.link.send, id, value, failure)

    def _tick(self) -> float:
        if time.monotonic() >= self._next_look:
            self.streams.forward()
            self.tasks.nudge()
            self._next_look = time.monotonic() + 0.05
        return 0.1 if self.tasks.busy else 0.5


def main(settings_file: str) -> None:
    """Be the worker that ``settings_file`` describes."""
    faulthandler.enable()
    gc.disable()  # imports make no garbage, and collecting during them takes a sixth of their time
    import torch.distributed as dist

    settings = Settings(**json.loads(Path(settings_file).read_text()))
    worker = Worker(settings)
    if settings.store is None:
        worker.join(dist.FileStore(f"{settings.folder}/store"))
    else:
        from nbdist.worker import remote

        store = remote.connect(settings, worker.socket)
        worker.join(store, address=settings.address, host=settings.host)
    gc.freeze()
    gc.enable()
    worker.serve()
    leave()


def leave() -> None:
    """Exit. Users' files are flushed, but no thread or half-open connection can hold this up."""
    atexit._run_exitfuncs()
    this_worker().shell.user_ns.clear()
    gc.collect()
    os._exit(0)
