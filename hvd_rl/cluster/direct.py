"""The direct sum: an allreduce of CPU tensors that negotiates nothing, and so can run inside an XLA loop.

A host's ranks meet in shared memory, and the first rank of each host joins a ring. The C++ is in
`horovod/direct/`, and `install-horovod` builds it into Horovod's library.
"""

import ctypes
import errno
import itertools
import math
import os
import socket
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvd_rl.cluster.host import SHARED_MEMORY, free_shared_memory_bytes, host_identity
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.errors import PeerLostError
from hvd_rl.specs.shares import share

Gather = Callable[[Any], list[Any]]  # returns every rank's JSON value, by rank


class UnavailableError(Exception):
    """Raised on all ranks at once. Its text says why the job cannot have the direct sum."""


class _SharedFile(NamedTuple):
    """Where a host's other ranks find the memory, which has no name and so cannot outlive the job."""

    path: str
    device: int
    inode: int


class DirectExchange:
    """This process's connection to the other ranks. Making it is a collective, and a process can make only one."""

    def __init__(self, hvd: Any, gather: Gather, timeout_seconds: float) -> None:
        self._operations, self._library = hvd.mpi_ops.MPI_LIB, _declared(hvd.mpi_ops._basics.MPI_LIB_CTYPES)
        self.transport = "MPI" if hvd.mpi_enabled() else "Gloo"
        identities = gather(host_identity())
        self.hosts = [
            [rank for rank, other in enumerate(identities) if other == identity]
            for identity in dict.fromkeys(identities)
        ]
        self.host = next(ranks for ranks in self.hosts if hvd.rank() in ranks)
        self.index = self.host.index(hvd.rank())  # among the host's ranks
        if len(self.hosts) > 1 and hvd.mpi_enabled() and not all(gather(hvd.mpi_threads_supported())):
            raise UnavailableError("this MPI allows only one thread")
        self._join_host(gather, timeout_seconds)
        if len(self.hosts) > 1:
            leaders = _array(ctypes.c_int, [ranks[0] for ranks in self.hosts])
            _check(self._library.horovod_direct_join_hosts(leaders, len(leaders), hvd.rank()))
        with tf.init_scope(), tf.device("/CPU:0"):
            # Every exchange reads this and then writes it, so TensorFlow and XLA keep them in the program's order.
            self._previous = tf.Variable(0.0, trainable=False)

    def _join_host(self, gather: Gather, timeout_seconds: float) -> None:
        size, shares = self._library.horovod_direct_shared_bytes(len(self.host)), len(self.host) > 1
        descriptor = shared_file = obstacle = None
        if shares and self.index == 0:
            try:
                descriptor, shared_file = _create_shared_file(size)
            except OSError as error:
                obstacle = _shortage(error, size)
        shared_file = gather(shared_file)[self.host[0]]
        if shared_file and self.index > 0:
            try:
                descriptor = _open_shared_file(_SharedFile(*shared_file))
            except OSError as error:
                obstacle = (
                    f"rank {self.host[self.index]} cannot open its host's shared memory: {error.strerror}"
                )
        if obstacle := next(filter(None, gather(obstacle)), None):
            if descriptor is not None:
                os.close(descriptor)
            raise UnavailableError(obstacle)
        failure = None
        if shares:
            ranks, timeout = _array(ctypes.c_int, self.host), ctypes.c_double(timeout_seconds)
            failure = self._library.horovod_direct_join_host(
                descriptor, ranks, len(ranks), self.index, timeout
            )
        # After this, a rank whose lock on the file is missing has died, and is not just late.
        if obstacle := next(filter(None, gather(failure and failure.decode())), None):
            raise UnavailableError(f"it failed in {obstacle}")

    @property
    def description(self) -> str:
        if len(self.hosts) == 1:
            return "direct sum in shared memory"
        within = "in shared memory, and " if any(len(ranks) > 1 for ranks in self.hosts) else ""
        return f"direct sum {within}over {self.transport} between {len(self.hosts)} hosts"

    @property
    def seconds(self) -> float:
        """The time that this process has spent in exchanges of tensors, waiting included."""
        return self._library.horovod_direct_seconds()

    @property
    def failure(self) -> str | None:
        """Why an exchange has failed, if one has. It names the lost rank where that shared this host."""
        text = self._library.horovod_direct_failure()
        return text.decode() if text else None

    def sum(self, tensor: "tf.Tensor") -> "tf.Tensor":
        """Returns the sum over all ranks, with the same bits on each. It takes float32 and float64."""
        tensor.shape.assert_is_fully_defined()
        count = tensor.shape.num_elements()
        if count == 0:
            return tensor
        return self._exchange(f"sum {tensor.dtype.size} {count}", tensor, tensor.shape)

    def rows_of(self, whole: Any) -> Any:
        """Returns this rank's rows of an array or tensor that the host's ranks divide along its first axis."""
        rows = share(whole.shape[0], len(self.host), self.index)
        return whole[rows.start : rows.stop]

    def sum_rows(self, tensor: "tf.Tensor") -> "tf.Tensor":
        """Returns `rows_of(sum(tensor))`, which on one host takes half the copying. It takes float32."""
        if len(self.hosts) > 1:
            return self.rows_of(self.sum(tensor))
        rows = share(tensor.shape[0], len(self.host), self.index)
        shape = tf.TensorShape([len(rows), *tensor.shape[1:]])
        return self._exchange(f"scatter {self._starts(tensor.shape)}", tensor, shape)

    def join_rows(self, rows: "tf.Tensor", count: int) -> "tf.Tensor":
        """Returns the float32 tensor of `count` rows, of which each of this host's ranks has given its own."""
        shape = tf.TensorShape([count, *rows.shape[1:]])
        return self._exchange(f"gather {self._starts(shape, rows.dtype.size)}", rows, shape)

    def _starts(self, shape: "tf.TensorShape", unit: int = 1) -> str:
        """Returns where each rank's rows begin in the flattened tensor, and where the last one's end."""
        firsts = [share(shape[0], len(self.host), index).start for index in range(len(self.host))]
        return " ".join(str(row * math.prod(shape[1:]) * unit) for row in [*firsts, shape[0]])

    def join_bytes(self, data: bytes) -> bytes:
        """Returns the bytes of this host's ranks, which may differ in length, one after the other."""
        lengths = self._gather_bytes(np.int64(len(data)).tobytes(), [8] * len(self.host))
        return self._gather_bytes(data, np.frombuffer(lengths, np.int64).tolist())

    def _gather_bytes(self, data: bytes, lengths: list[int]) -> bytes:
        starts = list(itertools.accumulate(lengths, initial=0))
        joined = ctypes.create_string_buffer(starts[-1])
        _check(self._library.horovod_direct_gather(data, joined, _array(ctypes.c_size_t, starts)))
        return joined.raw

    def _exchange(self, request: str, tensor: "tf.Tensor", shape: "tf.TensorShape") -> "tf.Tensor":
        inputs = [tensor, self._previous.read_value()]
        if tf.__internal__.get_enclosing_xla_context():
            from tensorflow.compiler.tf2xla.python import xla  # which has no public counterpart

            specs = [tf.TensorSpec(shape, tensor.dtype)]
            (result,) = xla.custom_call_v2(
                "horovod_direct", inputs, specs, request, has_side_effect=True, name="HorovodDirect"
            )
        else:
            result = self._operations.horovod_direct(*inputs, request=request, shape=shape)
            result.set_shape(shape)
        self._previous.assign(tf.cast(tf.reshape(result, [-1])[0], tf.float32))
        return result


def _create_shared_file(size: int) -> tuple[int, _SharedFile]:
    with tempfile.TemporaryFile(dir=SHARED_MEMORY) as file:
        os.posix_fallocate(file.fileno(), 0, size)  # or a full /dev/shm would end the rank later, with SIGBUS
        descriptor = os.dup(file.fileno())
    status = os.fstat(descriptor)
    return descriptor, _SharedFile(f"/proc/{os.getpid()}/fd/{descriptor}", status.st_dev, status.st_ino)


def _open_shared_file(file: _SharedFile) -> int:
    status = Path(file.path).stat()
    if (status.st_dev, status.st_ino) != (file.device, file.inode):
        raise OSError(errno.ESRCH, "/proc shows other processes than this job's")
    return os.open(file.path, os.O_RDWR)


def _shortage(error: OSError, size: int) -> str:
    place = f"{SHARED_MEMORY} on {socket.gethostname()}"
    if error.errno != errno.ENOSPC:
        return f"{place} cannot be used: {error.strerror}"
    return (
        f"{place} has {free_shared_memory_bytes() / 2**20:.1f} MB free, and the direct sum needs "
        f"{size / 2**20:.1f} MB. Free some, or give Docker --shm-size=2g"
    )


def _declared(library: ctypes.CDLL) -> ctypes.CDLL:
    library.horovod_direct_shared_bytes.restype = ctypes.c_size_t
    library.horovod_direct_seconds.restype = ctypes.c_double
    for name in ("join_host", "join_hosts", "gather", "failure"):
        getattr(library, f"horovod_direct_{name}").restype = ctypes.c_char_p
    return library


def _array(element: Any, values: Sequence[int]) -> Any:
    return (element * len(values))(*values)


def _check(failure: bytes | None) -> None:
    if failure:
        raise PeerLostError(failure.decode())
