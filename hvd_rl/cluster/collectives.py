"""The job's ranks and what they exchange. The only file that imports Horovod.

Only Horovod's tensor collectives are used: its object collectives unpickle what the network sends, and its
wrappers for tapes and variables fail on Keras 3. Exactly one collective is in flight at any time.
"""

import contextlib
import functools
import json
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from hvd_rl.cluster.devices import Placement
from hvd_rl.cluster.direct import DirectExchange, UnavailableError
from hvd_rl.cluster.horovod.version import horovod_problem, is_up_to_date, wakes_on_work
from hvd_rl.cluster.host import free_shared_memory_bytes
from hvd_rl.cluster.launcher import Launcher
from hvd_rl.cluster.nccl import Member, nccl_obstacle
from hvd_rl.cluster.tensorflow_import import import_tensorflow
from hvd_rl.errors import InputError, PeerLostError

# A process joins Horovod once, however many jobs it runs. So it does the direct sum, or learns why it cannot.
_direct: DirectExchange | UnavailableError | None = None


class Ranks:
    """This process's place in the job. Without a launcher it is the only rank, and needs no Horovod."""

    def __init__(
        self,
        launcher: Launcher | None = None,
        timeout_seconds: float = 60,
        timeline: Path | None = None,
        *,
        direct_sum: bool = True,
    ) -> None:
        self._timeout_seconds, self._wants_direct_sum = timeout_seconds, direct_sum
        self.why_not_direct = ""
        self.rank, self.size, self.local_rank, self.local_size = 0, 1, 0, 1
        self.may_wait = False  # for other ranks, at this moment
        if launcher is None or launcher.tasks == 1:
            self._tf = import_tensorflow()
            return
        if timeline:
            timeline.parent.mkdir(parents=True, exist_ok=True)
            os.environ["HOROVOD_TIMELINE"] = str(timeline)
        self._hvd = hvd = _start_horovod(launcher, timeout_seconds)
        self._tf = import_tensorflow()
        self.rank, self.size = hvd.rank(), hvd.size()
        self.local_rank, self.local_size = hvd.local_rank(), hvd.local_size()
        if self.size != launcher.tasks:
            raise _refusal(launcher, f"Horovod joined {self.size} of them. {_cure(launcher)}")

    @functools.cached_property
    def direct(self) -> DirectExchange | None:
        """The direct sum, if the job can have it. The first collective connects it, after devices are claimed."""
        global _direct
        if self.size == 1:
            return None
        wishes, builds = zip(*self._negotiated_gather([self._wants_direct_sum, is_up_to_date()]), strict=True)
        if not all(wishes):
            return None
        if not all(builds):
            rank = builds.index(False)
            self.why_not_direct = f"rank {rank} has another build of Horovod. Run: hvd-rl install-horovod"
            return None
        try:
            _direct = _direct or DirectExchange(self._hvd, self._negotiated_gather, self._timeout_seconds)
        except UnavailableError as error:
            _direct = error
        if isinstance(_direct, UnavailableError):
            self.why_not_direct = str(_direct)
            return None
        return _direct

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, by rank."""
        return _from_lines(self._join(_as_line(value)))

    def broadcast(self, data: bytes, root: int = 0) -> bytes:
        """The bytes of rank `root`."""
        return self._join(data if self.rank == root else b"")

    def _join(self, data: bytes) -> bytes:
        """Returns the bytes of all ranks, one after the other."""
        if self.size == 1:
            return data
        if self.direct and len(self.direct.hosts) == 1:
            with self.naming_lost_peers():
                return self.direct.join_bytes(data)
        return self._negotiated_join(data)

    def _negotiated_gather(self, value: Any) -> list[Any]:
        return _from_lines(self._negotiated_join(_as_line(value)))

    def _negotiated_join(self, data: bytes) -> bytes:
        with self._tf.device("/CPU:0"), self.naming_lost_peers():
            return self._hvd.allgather(np.frombuffer(data, np.uint8), name="gather").numpy().tobytes()

    @contextlib.contextmanager
    def naming_lost_peers(self) -> Iterator[None]:
        earlier, self.may_wait = self.may_wait, self.size > 1
        try:
            yield
        except self._tf.errors.OpError as error:
            if isinstance(_direct, DirectExchange) and (failure := _direct.failure):
                raise PeerLostError(failure) from error
            if self.size > 1 and any(word in error.message for word in ("Horovod", "gloo", "MPI")):
                raise PeerLostError("Another rank died or stopped answering.") from error
            raise
        finally:
            self.may_wait = earlier


def _as_line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _from_lines(lines: bytes) -> list[Any]:
    return [json.loads(line) for line in lines.splitlines()]


class Allreduce:
    """Sums tensors over the ranks, with the same bits on each. Making it is a collective.

    Ranks that all compute on CPUs use the direct sum. GPUs use Horovod's op, on NCCL if they can.
    """

    def __init__(self, ranks: Ranks, placement: Placement) -> None:
        self._tf, self._hvd = ranks._tf, ranks._hvd
        member = Member(
            bool(self._hvd.nccl_built()), placement.gpu, ranks.local_size, free_shared_memory_bytes()
        )
        members = [Member(*fields) for fields in ranks.gather(member)]
        has_gpus = any(member.gpu for member in members)
        self.direct = None if has_gpus else ranks.direct
        # What keeps the job from the quickest way for its devices, with the cure.
        self.obstacle = (nccl_obstacle(members) if has_gpus else ranks.why_not_direct) or ""
        uses_nccl = has_gpus and not self.obstacle
        self._device = placement.device if uses_nccl else "/CPU:0"
        if self.direct:
            self.way = self.direct.description
        elif uses_nccl:
            self.way = "NCCL"
        else:
            self.way = f"{'MPI' if self._hvd.mpi_enabled() else 'Gloo'} in host memory"

    @property
    def description(self) -> str:
        return f"{self.way}, because {self.obstacle}" if self.obstacle else self.way

    def __call__(self, tensor: Any) -> Any:
        """Works inside a graph. The direct sum also works under XLA."""
        with self._tf.device(self._device):
            if self.direct:
                return self.direct.sum(tensor)
            return self._hvd.mpi_ops._allreduce(tensor, op=self._hvd.Sum)


def _start_horovod(launcher: Launcher, timeout_seconds: float) -> Any:
    needs_mpi = launcher.name != "horovodrun"
    if problem := horovod_problem():
        raise _refusal(launcher, problem + " --mpi" * needs_mpi)
    # Asked first, because without a process manager to talk to, MPI may abort instead of starting alone.
    if launcher.name == "srun" and not any(name.startswith("PMI") for name in os.environ):
        raise _refusal(launcher, f"It gave them no way to find each other. {_cure(launcher)}")
    interface = os.environ.get("HOROVOD_GLOO_IFACE")
    if interface and interface not in (present := psutil.net_if_addrs()):
        error = _refusal(
            launcher,
            f"{socket.gethostname()} has no network interface {interface}, only {', '.join(present)}. "
            "Give --network-interface a name that every host has.",
        )
        error.alone = True
        raise error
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


def _refusal(launcher: Launcher, reason: str) -> InputError:
    return InputError(
        f"{launcher.name} started {launcher.tasks} tasks, which would train as separate jobs.\n{reason}"
    )


def _cure(launcher: Launcher) -> str:
    if launcher.name == "srun":
        return "Start the job with: srun --mpi=pmix ..."
    if launcher.name == "horovodrun":
        return "Unset the HOROVOD_ variables that horovodrun did not set."
    return f"Use the {launcher.name} of the MPI that Horovod was built with, or: horovodrun -np {launcher.tasks} ..."
