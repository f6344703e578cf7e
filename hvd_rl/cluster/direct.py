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
from types import ModuleType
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

    def __init__(
        self, hvd: ModuleType, gather: Gather, members: Sequence[int], timeout_seconds: float
    ) -> None:
        """All ranks of the job call this, and the `members` among them are connected."""
        # Horovod's library holds the direct sum both as a TensorFlow op and as plain C functions.
        self._operations = hvd.mpi_ops.MPI_LIB
        self._library = hvd.mpi_ops._basics.MPI_LIB_CTYPES
        _declare_result_types(self._library)
        self.transport = "MPI" if hvd.mpi_enabled() else "Gloo"
        self.members = list(members)
        self.hosts = _ranks_by_host(gather(host_identity()), members)
        # The members on this host. Any other rank counts as alone on its own.
        self.host = next((ranks for ranks in self.hosts if hvd.rank() in ranks), [hvd.rank()])
        self.index = self.host.index(hvd.rank())  # of this rank, among those
        if len(self.hosts) > 1 and hvd.mpi_enabled() and not all(gather(hvd.mpi_threads_supported())):
            raise UnavailableError("this MPI allows only one thread")
        self._join_host(gather, timeout_seconds)
        if len(self.hosts) > 1:
            leaders = _c_array(ctypes.c_int, [ranks[0] for ranks in self.hosts])
            _raise_on_failure(self._library.horovod_direct_join_hosts(leaders, len(leaders), hvd.rank()))
        with tf.init_scope(), tf.device("/CPU:0"):
            # Every exchange reads this and then writes it, so TensorFlow and XLA keep them in the program's order.
            self._order_token = tf.Variable(0.0, trainable=False)

    def _join_host(self, gather: Gather, timeout_seconds: float) -> None:
        """Connects the ranks of each host through shared memory. Raises UnavailableError if any host cannot."""
        descriptor = self._open_shared_memory(gather)
        failure = None
        if len(self.host) > 1:
            ranks = _c_array(ctypes.c_int, [self.members.index(rank) for rank in self.host])  # for messages
            failure = self._library.horovod_direct_join_host(
                descriptor, ranks, len(ranks), self.index, ctypes.c_double(timeout_seconds)
            )
        # After this, a rank whose lock on the file is missing has died, and is not just late.
        obstacle = _first_obstacle(gather, failure.decode() if failure else None)
        if obstacle:
            raise UnavailableError(f"it failed in {obstacle}")

    def _open_shared_memory(self, gather: Gather) -> int | None:
        """Returns the descriptor of a file that the host's first rank creates, or None for a host's only rank."""
        size = self._library.horovod_direct_shared_bytes(len(self.host))
        descriptor = None
        created_file = None
        obstacle = None
        if len(self.host) > 1 and self.index == 0:
            try:
                descriptor, created_file = _create_shared_file(size)
            except OSError as error:
                obstacle = _why_no_shared_memory(error, size)
        file_of_host = gather(created_file)[self.host[0]]
        if file_of_host and self.index > 0:
            try:
                descriptor = _open_shared_file(_SharedFile(*file_of_host))
            except OSError as error:
                obstacle = (
                    f"rank {self.host[self.index]} cannot open its host's shared memory: {error.strerror}"
                )
        obstacle = _first_obstacle(gather, obstacle)
        if obstacle:
            if descriptor is not None:
                os.close(descriptor)
            raise UnavailableError(obstacle)
        return descriptor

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

    def rows_of(self, whole: "np.ndarray | tf.Tensor") -> Any:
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

    def _starts(self, shape: "tf.TensorShape", element_size: int = 1) -> str:
        """Returns where each rank's rows begin in the flattened tensor, and where the last one's end."""
        row_count = shape[0]
        row_size = math.prod(shape[1:]) * element_size
        first_rows = [share(row_count, len(self.host), index).start for index in range(len(self.host))]
        return " ".join(str(row * row_size) for row in [*first_rows, row_count])

    def join_bytes(self, data: bytes) -> bytes:
        """Returns the bytes of this host's ranks, which may differ in length, one after the other."""
        lengths = self._gather_bytes(np.int64(len(data)).tobytes(), [8] * len(self.host))
        return self._gather_bytes(data, np.frombuffer(lengths, np.int64).tolist())

    def _gather_bytes(self, data: bytes, lengths: list[int]) -> bytes:
        starts = list(itertools.accumulate(lengths, initial=0))
        joined = ctypes.create_string_buffer(starts[-1])
        _raise_on_failure(
            self._library.horovod_direct_gather(data, joined, _c_array(ctypes.c_size_t, starts))
        )
        return joined.raw

    def _exchange(self, request: str, tensor: "tf.Tensor", shape: "tf.TensorShape") -> "tf.Tensor":
        """Runs the C++ exchange that `request` describes, as an XLA custom call or as a graph op.

        `ops.cc` parses the request, and `shape` is that of the result.
        """
        inputs = [tensor, self._order_token.read_value()]
        if tf.__internal__.get_enclosing_xla_context():
            from tensorflow.compiler.tf2xla.python import xla  # which has no public counterpart

            specs = [tf.TensorSpec(shape, tensor.dtype)]
            (result,) = xla.custom_call_v2(
                "horovod_direct", inputs, specs, request, has_side_effect=True, name="HorovodDirect"
            )
        else:
            result = self._operations.horovod_direct(*inputs, request=request, shape=shape)
            result.set_shape(shape)
        self._order_token.assign(tf.cast(tf.reshape(result, [-1])[0], tf.float32))
        return result


def _ranks_by_host(host_of_each_rank: list[str], members: Sequence[int]) -> list[list[int]]:
    ranks_by_host: dict[str, list[int]] = {}
    for rank in members:
        ranks_by_host.setdefault(host_of_each_rank[rank], []).append(rank)
    return list(ranks_by_host.values())


def _first_obstacle(gather: Gather, local_obstacle: str | None) -> str | None:
    """Returns, on every rank, the obstacle of the lowest rank that has one."""
    return next((obstacle for obstacle in gather(local_obstacle) if obstacle), None)


def _create_shared_file(size: int) -> tuple[int, _SharedFile]:
    """Returns the descriptor of a new file in shared memory, and where other processes find it."""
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


def _why_no_shared_memory(error: OSError, size: int) -> str:
    place = f"{SHARED_MEMORY} on {socket.gethostname()}"
    if error.errno != errno.ENOSPC:
        return f"{place} cannot be used: {error.strerror}"
    return (
        f"{place} has {free_shared_memory_bytes() / 2**20:.1f} MB free, and the direct sum needs "
        f"{size / 2**20:.1f} MB. Free some, or give Docker --shm-size=2g"
    )


def _declare_result_types(library: ctypes.CDLL) -> None:
    library.horovod_direct_shared_bytes.restype = ctypes.c_size_t
    library.horovod_direct_seconds.restype = ctypes.c_double
    for name in ("join_host", "join_hosts", "gather", "failure"):
        getattr(library, f"horovod_direct_{name}").restype = ctypes.c_char_p


def _c_array(element_type: Any, values: Sequence[int]) -> ctypes.Array:
    array_type = element_type * len(values)
    return array_type(*values)


def _raise_on_failure(failure: bytes | None) -> None:
    """Takes the result of a C function, which is a message if it has failed."""
    if failure:
        raise PeerLostError(failure.decode())
