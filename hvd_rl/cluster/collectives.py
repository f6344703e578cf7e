"""The job's ranks and what they exchange. The only file that imports Horovod.

Only Horovod's tensor collectives are used: its object collectives unpickle what the network sends, and its
wrappers for tapes and variables fail on Keras 3. Exactly one collective is in flight at any time.
"""

import contextlib
import copy
import functools
import json
import os
import re
import socket
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import psutil

from hvd_rl.cluster.devices import Placement
from hvd_rl.cluster.direct import DirectExchange, UnavailableError
from hvd_rl.cluster.horovod.version import horovod_problem, is_up_to_date, wakes_on_work
from hvd_rl.cluster.host import free_shared_memory_bytes
from hvd_rl.cluster.launcher import Launcher
from hvd_rl.cluster.nccl import RankResources, nccl_obstacle
from hvd_rl.cluster.tensorflow_import import import_tensorflow, tf
from hvd_rl.errors import InputError, JobError, PeerLostError

# A process joins Horovod once, however many jobs it runs. The same goes for the direct sum, or its failure.
_direct: DirectExchange | UnavailableError | None = None
_learners_set: Any = (
    None  # Horovod's process set of the latest job that had acting ranks and several learners
)
# The causes that mean a lost rank. A library's name is not enough: every failed op's message has its node's name.
_LOST_PEER = re.compile(
    r"Horovod has been shut down|is not a member of the provided process set"  # Horovod's thread has ended
    r"|\[(?!enforce)[^]\n]*gloo/transport/[^]\n]*\] |timeout caused pair closure"  # Gloo's connection has failed
    r"|remote process exited"  # NCCL's
)
_NCCL_FAULT = re.compile(r"(nccl\w+ failed|NCCL async error): [^\n[]*")


class Ranks:
    """This process's place in the job. Without a launcher it is the only rank, and needs no Horovod.

    `gather` and `broadcast` are collectives: every rank has to call them, in the same order. After `divide`, another
    such object stands for the learners alone.
    """

    def __init__(
        self,
        launcher: Launcher | None = None,
        timeout_seconds: float = 60,
        timeline: Path | None = None,
        *,
        direct_sum: bool = True,
    ) -> None:
        self.rank = 0
        self.size = 1
        self.local_rank = 0  # among the ranks of this host
        self.local_size = 1
        self.why_not_direct = ""  # what keeps the job from the direct sum that it asked for
        self._waiting = threading.Event()  # shared with the learners' group
        self._horovod_ranks = [0]  # Horovod's number for each of ours
        self._timeout_seconds = timeout_seconds
        self._wants_direct_sum = direct_sum
        if launcher is not None and launcher.tasks != 1:
            self._join_job(launcher, timeline)
        self._tf = import_tensorflow()

    def _join_job(self, launcher: Launcher, timeline: Path | None) -> None:
        if timeline:
            timeline.parent.mkdir(parents=True, exist_ok=True)
            os.environ["HOROVOD_TIMELINE"] = str(timeline)
        self._hvd = _start_horovod(launcher, self._timeout_seconds)
        self.rank = self._hvd.rank()
        self.size = self._hvd.size()
        self.local_rank = self._hvd.local_rank()
        self.local_size = self._hvd.local_size()
        self._horovod_ranks = list(range(self.size))
        self._process_set = self._hvd.global_process_set
        if self.size != launcher.tasks:
            raise _refusal(launcher, f"Horovod joined {self.size} of them. {_how_to_launch(launcher)}")

    @property
    def may_wait(self) -> bool:
        """Whether this rank may be waiting for others at this moment."""
        return self._waiting.is_set()

    def divide(self, learners: Sequence[int]) -> "Ranks | None":
        """Returns the group of these ranks, or None on any other. All ranks of the job call this together.

        The job is numbered anew with the learners first, so that rank 0 learns and no rank has two numbers.
        """
        group = copy.copy(self)
        group.size = len(learners)
        group._horovod_ranks = list(learners)
        if group.size > 1:
            group._process_set = self._process_set_of(learners)
        group.direct = self._connect_direct(learners)
        group.why_not_direct = self.why_not_direct
        self.direct = None
        self._horovod_ranks = [*learners, *(rank for rank in range(self.size) if rank not in learners)]
        self.rank = group.rank = self._horovod_ranks.index(self._hvd.rank())
        return group if self.rank < group.size else None

    def _process_set_of(self, learners: Sequence[int]) -> Any:
        global _learners_set
        if _learners_set is None or _learners_set.ranks != list(learners):
            self._allow_changes_of_process_sets(True)
            try:
                if _learners_set is not None:
                    self._hvd.remove_process_set(_learners_set)
                _learners_set = self._hvd.add_process_set(list(learners))
            except ValueError as error:
                raise PeerLostError("Another rank died or stopped answering.") from error
            self._allow_changes_of_process_sets(False)
        return _learners_set

    def _allow_changes_of_process_sets(self, allowed: bool) -> None:
        """See `horovod/background/turns.h`."""
        self._hvd.mpi_ops._basics.MPI_LIB_CTYPES.horovod_allow_changes_of_process_sets(allowed)
        self.gather_by_horovod(None)

    @functools.cached_property
    def direct(self) -> DirectExchange | None:
        """The direct sum, if the job can have it. The first collective connects it, after devices are claimed."""
        return self._connect_direct(range(self.size))

    def _connect_direct(self, members: Sequence[int]) -> DirectExchange | None:
        global _direct
        if len(members) == 1:
            return None
        answers = self.gather_by_horovod([self._wants_direct_sum, is_up_to_date()])
        wants_direct_sum, has_our_build = zip(*answers, strict=True)
        if not all(wants_direct_sum):
            return None
        if not all(has_our_build):
            rank = has_our_build.index(False)
            self.why_not_direct = f"rank {rank} has another build of Horovod. Run: hvd-rl install-horovod"
            return None
        if _direct is None:
            try:
                _direct = DirectExchange(self._hvd, self.gather_by_horovod, members, self._timeout_seconds)
            except UnavailableError as error:
                _direct = error
        if isinstance(_direct, UnavailableError):
            self.why_not_direct = str(_direct)
            return None
        if _direct.members != list(members):
            self.why_not_direct = "an earlier job of this process had other learners"
            return None
        return _direct

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's value, by rank. Values travel as JSON, so a tuple arrives as a list."""
        return self._in_our_order(_from_json_lines(self._concatenate(_to_json_line(value))))

    def broadcast(self, data: bytes, root: int = 0) -> bytes:
        """Returns the bytes of rank `root`, on every rank."""
        return self._concatenate(data if self.rank == root else b"")

    def _concatenate(self, data: bytes) -> bytes:
        """Returns the bytes of all ranks, one after the other."""
        if self.size == 1:
            return data
        if self.direct and len(self.direct.hosts) == 1:
            with self.naming_lost_peers():
                return self.direct.join_bytes(data)
        return self._concatenate_by_horovod(data)

    def gather_by_horovod(self, value: Any) -> list[Any]:
        """Works like `gather`, but never connects the direct sum."""
        return self._in_our_order(_from_json_lines(self._concatenate_by_horovod(_to_json_line(value))))

    def _concatenate_by_horovod(self, data: bytes) -> bytes:
        with self._tf.device("/CPU:0"), self.naming_lost_peers():
            tensor = np.frombuffer(data, np.uint8)
            return self._hvd.allgather(tensor, "gather", process_set=self._process_set).numpy().tobytes()

    def _in_our_order(self, values: list[Any]) -> list[Any]:
        """Takes one value for each rank, in the order of Horovod's numbers."""
        by_horovod_rank = dict(zip(sorted(self._horovod_ranks), values, strict=True))
        return [by_horovod_rank[rank] for rank in self._horovod_ranks]

    # Between the learners and the acting ranks of a divided job

    def send_from_first(self, data: bytes) -> bytes:
        """Returns the bytes of rank 0 on every rank. They spread along a tree, where `broadcast` takes a ring."""
        root = self._horovod_ranks[0]
        with self._tf.device("/CPU:0"), self.naming_lost_peers():
            length = int(self._hvd.broadcast(self._tf.constant([len(data)], "int64"), root, "length")[0])
            array = np.frombuffer(data, np.uint8) if self.rank == 0 else np.zeros(length, np.uint8)
            return self._hvd.broadcast(self._tf.constant(array), root, "bytes").numpy().tobytes()

    def scatter(self, messages: Sequence[bytes]) -> list[bytes]:
        """Sends each rank its message, and returns each rank's message to this one."""
        outgoing = [messages[rank] for rank in np.argsort(self._horovod_ranks)]
        with self._tf.device("/CPU:0"), self.naming_lost_peers():
            joined = self._tf.constant(np.frombuffer(b"".join(outgoing), np.uint8))
            received, lengths = self._hvd.alltoall(joined, list(map(len, outgoing)), "scatter")
            parts = np.split(received.numpy(), lengths.numpy().cumsum()[:-1])
        return self._in_our_order([part.tobytes() for part in parts])

    @contextlib.contextmanager
    def naming_lost_peers(self) -> Iterator[None]:
        """Surrounds code that runs collectives, and raises PeerLostError if one fails because a rank is lost."""
        was_waiting = self.may_wait
        if self.size > 1:
            self._waiting.set()
        try:
            yield
        except self._tf.errors.OpError as error:
            if isinstance(_direct, DirectExchange) and _direct.failure:
                raise PeerLostError(_direct.failure) from error
            if self.size > 1 and _LOST_PEER.search(error.message):
                raise PeerLostError("Another rank died or stopped answering.") from error
            if self.size > 1 and (fault := _NCCL_FAULT.search(error.message)):
                raise JobError(
                    f"{fault[0].strip()}\nStart the job with NCCL_DEBUG=WARN to see why, or sum in host memory "
                    "after: hvd-rl install-horovod --no-nccl"
                ) from error
            raise
        finally:
            if not was_waiting:
                self._waiting.clear()


def _to_json_line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _from_json_lines(lines: bytes) -> list[Any]:
    return [json.loads(line) for line in lines.splitlines()]


class Allreduce:
    """Sums tensors over the ranks, with the same bits on each. Making it is a collective.

    Ranks that all compute on CPUs use the direct sum. GPUs use Horovod's op, on NCCL if they can.
    """

    def __init__(self, ranks: Ranks, placement: Placement) -> None:
        self._hvd = ranks._hvd
        self._process_set = ranks._process_set
        local_resources = RankResources(
            nccl_built=bool(self._hvd.nccl_built()),
            gpu=placement.gpu,
            local_ranks=ranks.local_size,
            free_shared_memory=free_shared_memory_bytes(),
        )
        resources = [RankResources(*fields) for fields in ranks.gather(local_resources)]
        has_gpus = any(rank.gpu for rank in resources)
        self.direct = None if has_gpus else ranks.direct
        # The obstacle is what keeps the job from the quickest way for its devices, with the cure.
        if has_gpus:
            self.obstacle = nccl_obstacle(resources) or ""
        else:
            self.obstacle = ranks.why_not_direct
        uses_nccl = has_gpus and not self.obstacle
        self._device = placement.device if uses_nccl else "/CPU:0"
        if self.direct:
            self.way = self.direct.description
        elif uses_nccl:
            self.way = "NCCL"
        elif self._hvd.mpi_enabled():
            self.way = "MPI in host memory"
        else:
            self.way = "Gloo in host memory"

    @property
    def description(self) -> str:
        return f"{self.way}, because {self.obstacle}" if self.obstacle else self.way

    def __call__(self, tensor: "tf.Tensor") -> "tf.Tensor":
        """Returns the sum over all ranks. It works inside a graph, and the direct sum also works under XLA."""
        with tf.device(self._device):
            if self.direct:
                return self.direct.sum(tensor)
            return self._hvd.mpi_ops._allreduce(tensor, op=self._hvd.Sum, process_set=self._process_set)


def _start_horovod(launcher: Launcher, timeout_seconds: float) -> ModuleType:
    """Imports and initialises Horovod. Raises InputError where the launcher's tasks could not form one job."""
    needs_mpi = launcher.name != "horovodrun"
    if problem := horovod_problem():
        # The problem's text ends with the command that installs Horovod.
        raise _refusal(launcher, f"{problem} --mpi" if needs_mpi else problem)
    # This is asked first because, without a process manager to talk to, MPI may abort instead of starting alone.
    if launcher.name == "srun" and not any(name.startswith("PMI") for name in os.environ):
        raise _refusal(launcher, f"It gave them no way to find each other. {_how_to_launch(launcher)}")
    _require_network_interface(launcher)
    os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(int(timeout_seconds)))
    os.environ.setdefault("HOROVOD_STALL_CHECK_DISABLE", "1")  # our watchdog names the rank and the place
    os.environ.setdefault("HOROVOD_CYCLE_TIME", "100" if wakes_on_work() else "1")  # milliseconds
    os.environ.setdefault("HOROVOD_LOG_LEVEL", "fatal")
    import_tensorflow()
    try:
        import horovod.tensorflow as hvd
    except Exception as error:
        problem = f"Horovod does not load ({error}).\nRun: hvd-rl install-horovod --rebuild"
        raise _refusal(launcher, problem) from None
    if needs_mpi and not hvd.mpi_built():
        raise _refusal(
            launcher,
            f"Horovod is built without MPI. Run: hvd-rl install-horovod --mpi\n"
            f"Or start the job with: horovodrun -np {launcher.tasks} ...",
        )
    hvd.init()
    return hvd


def _require_network_interface(launcher: Launcher) -> None:
    """Raises InputError if this host lacks the interface that `horovodrun --network-interface` names."""
    interface = os.environ.get("HOROVOD_GLOO_IFACE")
    if not interface:
        return
    interfaces = psutil.net_if_addrs()
    if interface not in interfaces:
        error = _refusal(
            launcher,
            f"{socket.gethostname()} has no network interface {interface}, only {', '.join(interfaces)}. "
            "Give --network-interface a name that every host has.",
        )
        error.only_on_this_rank = True
        raise error


def _refusal(launcher: Launcher, reason: str) -> InputError:
    return InputError(
        f"{launcher.name} started {launcher.tasks} tasks, which would train as separate jobs.\n{reason}"
    )


def _how_to_launch(launcher: Launcher) -> str:
    if launcher.name == "srun":
        return "Start the job with: srun --mpi=pmix ..."
    if launcher.name == "horovodrun":
        return "Unset the HOROVOD_ variables that horovodrun did not set."
    return f"Use the {launcher.name} of the MPI that Horovod was built with, or: horovodrun -np {launcher.tasks} ..."
