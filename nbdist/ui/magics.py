"""The magics. They only parse their arguments, and call `nbdist.Cluster`."""

import argparse
import bdb
import contextlib
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring
from IPython.display import display

from nbdist.cluster import Cluster, ClusterError, WorkerError, current, devices, session
from nbdist.cluster.selectors import abbreviate, select
from nbdist.ui.magics_assist import Assistant
from nbdist.ui.magics_input import CellRouter, split_pulls

if TYPE_CHECKING:
    from nbdist.traffic.profile import Profile

_SHOWS_FAILURES = re.compile(r"^\s*%(dist_wait|dist_status|sync)\b", re.MULTILINE)
_on = argument(
    "--on",
    metavar="SELECTOR",
    help='workers by name, glob or rank, such as ps0, "ps*" or 0,2-3 (default: all trainers)',
)
_background = argument("--background", action="store_true", help="return at once")
_queue = argument("--queue", action="store_true", help="wait for busy workers instead of failing")


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """Show a mistake in the arguments as one message, without nbdist's frames."""
    try:
        yield
    except (ValueError, TimeoutError) as error:
        raise ClusterError(str(error)) from None


@magics_class
class DistributedMagics(Magics):
    """Cells on the workers, and the cluster's life."""

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._shell = shell
        self._router = CellRouter(shell, list(self.magics["line"]))
        Assistant(shell, self._router.is_sent)
        shell.events.register("pre_run_cell", _report_background)

    @magic_arguments()
    @argument("-n", "--workers", type=int, help="trainers (default: one per GPU, or 2 without any)")
    @argument("--ps", type=int, default=0, metavar="M", help="parameter servers (default: none)")
    @argument("-g", "--gpus", metavar="0,1", help="the trainers' GPUs (default: all)")
    @argument("--ps-gpus", metavar="2", help="the servers' GPUs (default: they use the CPU)")
    @argument("--device", choices=["cpu", "cuda"], help="default: cuda, if there is a GPU")
    @argument("--hosts", type=int, metavar="H", help="run the workers on H hosts, which then join")
    @argument("--listen", metavar="ADDRESS[:PORT]", help="where those hosts reach the notebook")
    @line_magic
    def dist_init(self, line: str) -> None:
        """Start workers in the background. Cells wait until they are ready.

        A cluster that is already running is never replaced, and keeps its variables.
        """
        args = parse_argstring(self.dist_init, line)
        options = {"gpus": args.gpus, "ps_gpus": args.ps_gpus, "device": args.device}
        if (cluster := session.running()) and cluster.dead:
            try:
                cluster.wait_until_ready()
            except WorkerError as error:  # it never started, so there is nothing to keep
                print(error, file=sys.stderr)
        with _plainly():
            if (cluster := session.running()) is None:
                network = {"hosts": args.hosts, "listen": args.listen}
                session.make_current(
                    cluster := Cluster(args.workers, args.ps, **options, **network)
                )
                if not args.hosts:
                    print(f"Starting {_describe(cluster)}.")
                return
            if args.hosts or cluster.join_command:
                sizes = len(cluster.trainers), len(cluster.names) - len(cluster.trainers)
                same = args.hosts and cluster.join_command and sizes == (args.workers, args.ps)
            else:
                wanted = devices.assign(
                    args.workers, args.ps, **options, gpu_count=devices.count_gpus()
                )
                same = wanted.devices == cluster.devices
        if not same:
            raise ClusterError(
                f"A cluster is already running, with {_describe(cluster)}. To replace it, and lose "
                "its variables, run %dist_shutdown first."
            )
        print(f"Already running: {_describe(cluster)}. Variables are kept.")
        if None in cluster.hosts.values():
            print(f"Not every host is there. Run on each of the others:\n  {cluster.join_command}")
        if cluster.dead:
            print(f"{abbreviate(cluster.dead)} died; %dist_restart replaces the dead.")

    @magic_arguments()
    @argument("--on", nargs="+", metavar="SELECTOR", help=_on.kwds["help"])
    @_background
    @_queue
    @cell_magic
    def distributed(self, line: str, cell: str) -> None:
        """Run this cell on the workers. It starts a default cluster if none is running.

        Workers keep their variables, and begin with torch, dist, nbdist, rank, world_size, device
        and worker_name. Any other name that the cell reads is sent from the notebook.
        """
        self._run(parse_argstring(self.distributed, line), cell)

    @magic_arguments()
    @argument("on", nargs="+", metavar="RANKS", help="such as [0,2-3]")
    @_background
    @_queue
    @cell_magic
    def rank(self, line: str, cell: str) -> None:
        """Run this cell on some of the trainers; short for %%distributed --on."""
        self._run(parse_argstring(self.rank, line), cell)

    def _run(self, args: argparse.Namespace, cell: str) -> None:
        if session.running() is None:
            self.dist_init("")
        on = args.on and ",".join(part.strip(",") for part in args.on)
        with _plainly():
            run = current().run(cell, on, args.background, args.queue)
        if run.debugger_quit:
            raise bdb.BdbQuit  # IPython shows nothing, and runs no further cells, as in a local one

    @no_var_expand
    @cell_magic
    def local(self, line: str, cell: str) -> None:
        """Run this cell in the notebook, although %dist_mode is on."""
        self._shell.run_cell(cell)  # normally `CellRouter` has just dropped the first line

    @magic_arguments()
    @argument("names", nargs="+", metavar="NAME")
    @_on
    @line_magic
    def dist_push(self, line: str) -> None:
        """Copy the notebook's variables to the workers, whatever their size.

        They replace the workers' own, at once or at the next step boundary.
        """
        args = parse_argstring(self.dist_push, line)
        names = ",".join(args.names).replace(",", " ").split()
        if missing := [name for name in names if name not in self._shell.user_ns]:
            raise ClusterError(f"The notebook has no variable `{missing[0]}`; nothing was pushed.")
        with _plainly():
            current().push({name: self._shell.user_ns[name] for name in names}, on=args.on)

    @magic_arguments()
    @argument("names", nargs="+", metavar="NAME[=EXPRESSION]")
    @argument("--on", metavar="WORKER", help="whose value (default: trainer0)")
    @no_var_expand
    @line_magic
    def dist_pull(self, line: str) -> None:
        """Copy variables from a worker to the notebook: whole, plain and on the CPU.

        Shards are joined. During training, this happens at the next step boundary.
        """
        args = self.dist_pull.parser.parse_intermixed_args(split_pulls(line))
        pulls = [item.rstrip(",").partition("=") for item in args.names]
        for item, (name, _, _) in zip(args.names, pulls, strict=True):
            if not name.strip().isidentifier():
                raise ClusterError(f"Give the value a name, as in: %dist_pull value={item}")
        for name, _, expression in pulls:
            with _plainly():
                current().pull_into(name.strip(), expression, on=args.on)

    @line_magic
    def dist_status(self, line: str) -> None:
        """Show each worker's role, device, pid, memory, state and current line."""
        if (cluster := session.running()) is None:
            print("No cluster is running. Start one with %dist_init.")
        else:
            display(cluster.status())

    @magic_arguments()
    @argument("--timeout", type=float, default=60, metavar="SECONDS", help="for each of its steps")
    @line_magic
    def dist_check(self, line: str) -> None:
        """Test this cluster: each placement beside DDP, a recovery, and the bandwidth.

        Jobs, variables and traffic records are left alone. The report is fit for a bug report.
        """
        with _plainly():
            display(current().check(parse_argstring(self.dist_check, line).timeout))

    @magic_arguments()
    @argument("-n", "--steps", type=int, default=5, help="how many to average (default: 5)")
    @argument("--timeout", type=float, default=60, metavar="SECONDS", help="to wait for them")
    @line_magic
    def dist_profile(self, line: str) -> "Profile":
        """Show each trainer's data, forward, backward, update and waiting time in a step.

        It takes the next steps of a background cell, or else the last steps that were run.
        """
        args = parse_argstring(self.dist_profile, line)
        with _plainly():
            return current().profile(args.steps, args.timeout)

    @magic_arguments()
    @argument("--timeout", type=float, metavar="SECONDS", help="give up, and leave them running")
    @line_magic
    def dist_wait(self, line: str) -> None:
        """Wait for the background cells, and raise the error of one that failed.

        The stop button interrupts the cell that is being waited for.
        """
        with _plainly():
            current().wait(parse_argstring(self.dist_wait, line).timeout)

    @line_magic
    def sync(self, line: str) -> None:
        """Wait for the background cells, and then for the work queued on the workers' GPUs."""
        current().synchronize()

    @line_magic
    def dist_interrupt(self, line: str) -> None:
        """Stop the running cells, and drop the queued ones. Variables are kept."""
        current().interrupt()

    @magic_arguments()
    @argument("--all", action="store_true", help="start afresh; all variables are lost")
    @argument("--on", metavar="SELECTOR", help="also kill and replace these, if they are stuck")
    @line_magic
    def dist_restart(self, line: str) -> None:
        """Replace the workers that have died. The others keep their variables."""
        args = parse_argstring(self.dist_restart, line)
        with _plainly():
            replaced = current().restart(args.on, all=args.all)
        if replaced:
            print(f"Restarted {abbreviate(replaced)}, with no variables.")
        else:
            print("No worker is dead. %dist_restart --all starts afresh.")

    @line_magic
    def dist_shutdown(self, line: str) -> None:
        """End the workers. Their variables and logs are lost."""
        if (cluster := session.running()) is None:
            print("No cluster is running.")
        else:
            cluster.shutdown()

    @magic_arguments()
    @argument("--enable", action="store_true", help="run plain cells on the trainers")
    @argument("--disable", action="store_true", help="run them in the notebook again")
    @line_magic
    def dist_mode(self, line: str) -> None:
        """Send plain cells to the trainers, as if they began with %%distributed.

        Cells with %%local, with nbdist's line magics or with its widgets stay in the notebook.
        """
        args = parse_argstring(self.dist_mode, line)
        if args.enable and args.disable:
            raise ClusterError("Give --enable or --disable, not both.")
        if args.enable or args.disable:
            self._router.enabled = args.enable
        print(
            f"Plain cells run {'on the trainers' if self._router.enabled else 'in the notebook'}."
        )

    @magic_arguments()
    @argument("--on", metavar="WORKER", help="default: the worker that failed first")
    @line_magic
    def dist_debug(self, line: str) -> None:
        """Open the debugger where the last distributed cell failed."""
        with _plainly():
            current().debug(parse_argstring(self.dist_debug, line).on)

    @magic_arguments()
    @_on
    @argument("-n", "--lines", type=int, default=20, help="how many to show (default: 20)")
    @line_magic
    def dist_log(self, line: str) -> None:
        """Show the end of the workers' full output, and the files that hold it."""
        args, cluster = parse_argstring(self.dist_log, line), current()
        with _plainly():
            for worker in select(args.on, cluster.names):
                for stream in ("stdout", "stderr"):
                    if text := cluster.log(worker, stream, args.lines):
                        print(f"==> {cluster.log_path(worker, stream)} <==")
                        print(text[-100_000:].rstrip())

    @magic_arguments()
    @argument("folder")
    @argument("extra", nargs="*", metavar="NAME", help="the trainers' variables to save with it")
    @argument("--job", default="model")
    @line_magic
    def dist_save(self, line: str) -> None:
        """Save a job's checkpoint, also while it trains in the background."""
        args = parse_argstring(self.dist_save, line)
        with _plainly():
            current().save(args.folder.strip("'\""), args.job, args.extra)

    @magic_arguments()
    @argument("path", help="the script to write, such as train.py")
    @argument("--since", type=int, default=0, metavar="N", help="leave out the cells before In[N]")
    @argument("--force", action="store_true", help="replace a file that is not an unedited export")
    @line_magic
    def dist_export(self, line: str) -> None:
        """Write a script for torchrun from the distributed cells that succeeded.

        It has the notebook's definitions that they need, and the plans in force.
        """
        args = parse_argstring(self.dist_export, line)
        with _plainly():
            print(current().export(args.path.strip("'\""), args.since, args.force))


def _report_background(info: Any) -> None:
    """Before each cell: what the user may have missed of the background cells."""
    if cluster := session.running():
        cluster.background.follow_page()
        if not _SHOWS_FAILURES.search(info.raw_cell):
            cluster.background.tell_failures()


def _describe(cluster: Cluster) -> str:
    by_device: dict[str, list[str]] = {}
    for name, device in cluster.devices.items():
        by_device.setdefault(device, []).append(name)
    return "; ".join(f"{abbreviate(names)} on {device}" for device, names in by_device.items())


def register(shell: Any) -> None:
    """Add the magics to a shell, once."""
    if "DistributedMagics" not in shell.magics_manager.registry:
        shell.register_magics(DistributedMagics)
