"""The job's ranks and what they exchange. The only file that imports Horovod.

Only Horovod's tensor collectives are used: its object collectives unpickle what the network sends, and its
wrappers for tapes and variables fail on Keras 3. Exactly one collective is in flight at any time.
"""

import contextlib
import json
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from hvd_rl.cluster.devices import Placement
from hvd_rl.cluster.horovod.version import horovod_problem, wakes_on_work
from hvd_rl.cluster.host import free_shared_memory_bytes
from hvd_rl.cluster.launcher import Launcher
from hvd_rl.cluster.nccl import Member, nccl_obstacle
from hvd_rl.cluster.tensorflow_import import import_tensorflow
from hvd_rl.errors import InputError, JobError


class PeerLostError(JobError):
    """A collective failed because another rank has died or has stopped answering."""


class Ranks:
    """This process's place in the job. Without a launcher it is the only rank, and needs no Horovod."""

    def __init__(
        self, launcher: Launcher | None = None, timeout_seconds: float = 60, timeline: Path | None = None
    ) -> None:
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

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, by rank."""
        text = json.dumps(value) + "\n"
        if self.size > 1:
            with self._tf.device("/CPU:0"), self.naming_lost_peers():
                everyone = self._hvd.allgather(np.frombuffer(text.encode(), np.uint8), name="gather")
                text = everyone.numpy().tobytes().decode()
        return [json.loads(line) for line in text.splitlines()]

    def broadcast(self, data: bytes, root: int = 0) -> bytes:
        """The bytes of rank `root`."""
        if self.size == 1:
            return data
        own = np.frombuffer(data if self.rank == root else b"", np.uint8)
        with self._tf.device("/CPU:0"), self.naming_lost_peers():
            return self._hvd.allgather(own, name="broadcast").numpy().tobytes()

    @contextlib.contextmanager
    def naming_lost_peers(self) -> Iterator[None]:
        earlier, self.may_wait = self.may_wait, self.size > 1
        try:
            yield
        except self._tf.errors.OpError as error:
            if self.size > 1 and any(word in error.message for word in ("Horovod", "gloo", "MPI")):
                raise PeerLostError("Another rank died or stopped answering.") from error
            raise
        finally:
            self.may_wait = earlier


class Allreduce:
    """Sums tensors over the ranks, with the same bits on each. Making it is a collective."""

    def __init__(self, ranks: Ranks, placement: Placement) -> None:
        self._tf, self._hvd = ranks._tf, ranks._hvd
        own = Member(
            bool(self._hvd.nccl_built()), placement.gpu, ranks.local_size, free_shared_memory_bytes()
        )
        members = [Member(*member) for member in ranks.gather(own)]
        obstacle = nccl_obstacle(members)
        self._device = "/CPU:0" if obstacle else placement.device
        in_host = f"{'MPI' if self._hvd.mpi_enabled() else 'Gloo'} in host memory"
        because = f", because {obstacle}" * any(member.gpu for member in members)
        self.way = in_host + because if obstacle else "NCCL"

    def __call__(self, tensor: Any) -> Any:
        """Works inside a graph."""
        with self._tf.device(self._device):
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
