"""Checks an allreduce on each rank's device against the known sum, and times it.

As a program under a launcher, it prints the measurement as JSON, or exits with an error.
"""

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hvd_rl.cluster.collectives import Allreduce, Ranks
from hvd_rl.cluster.devices import Placement, claim_device
from hvd_rl.cluster.launcher import detect_launcher
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.errors import JobError, ReportedError

_HOROVODRUN = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "--disable-cache"]
_THIS_PROGRAM = [sys.executable, "-m", "hvd_rl.cluster.allreduce_check"]
ON_TWO_LOCAL_RANKS = [*_HOROVODRUN, "-np", "2", "-H", "localhost:2", *_THIS_PROGRAM]
LARGE_FLOATS = 2**21  # a little more than the Nature network's gradient
_LIMIT_SECONDS = 120
_CURE = (
    "Across hosts, name the interface that joins them: horovodrun --network-interface NAME. With NCCL, "
    "NCCL_DEBUG=INFO shows the cause, and `hvd-rl install-horovod --no-nccl` does without it."
)


class Measurement(NamedTuple):
    """How quick a correct allreduce was."""

    ranks: int
    way: str
    latency_seconds: float
    bytes_per_second: float  # the tensor's size over the time of its allreduce


def measure_allreduce(ranks: Ranks, placement: Placement) -> Measurement:
    """Times the allreduce of one float and of a large tensor, and returns the slowest rank's medians.

    All ranks call this together. Raises JobError if a sum fails or is wrong.
    """
    with _time_limit(ranks.rank):
        allreduce = Allreduce(ranks, placement)
        way = allreduce.description
        try:
            with tf.device(placement.device):
                small_seconds = _time_sum(allreduce, ranks, floats=1, repeats=50)
                large_seconds = _time_sum(allreduce, ranks, floats=LARGE_FLOATS, repeats=8)
        except tf.errors.OpError as error:
            cause = error.message.strip().splitlines()[-1]
            failure = JobError(f"The allreduce ({way}) failed on rank {ranks.rank}: {cause}\n{_CURE}")
            failure.only_on_this_rank = True
            raise failure from None
        seconds_by_rank = ranks.gather([small_seconds, large_seconds])
    wrong_ranks = [str(rank) for rank, seconds in enumerate(seconds_by_rank) if None in seconds]
    if wrong_ranks:
        raise JobError(
            f"The allreduce ({way}) gave a wrong sum on rank {', '.join(wrong_ranks)}. Do not train with it.\n"
            "On every host, run: hvd-rl install-horovod --rebuild --no-nccl"
        )
    slowest_small, slowest_large = np.max(seconds_by_rank, axis=0).tolist()
    return Measurement(
        ranks.size, way, latency_seconds=slowest_small, bytes_per_second=LARGE_FLOATS * 4 / slowest_large
    )


def _time_sum(allreduce: Allreduce, ranks: Ranks, floats: int, repeats: int) -> float | None:
    """Returns the median time of an allreduce of this many floats, or None if any sum is wrong."""
    # Whole numbers that differ by rank and place, so that float32 sums are exact up to 2,000 ranks.
    ramp = np.arange(floats, dtype=np.float32) % 7 + 1
    expected = ramp * sum(range(ranks.size + 1))
    summand = tf.identity(tf.constant(ramp * (ranks.rank + 1)))
    sum_once = allreduce
    is_correct = True
    if allreduce.direct:
        # The direct sum is checked once as an op of its own, and then timed under XLA, as the learner runs it.
        is_correct = np.array_equal(allreduce(summand), expected)
        sum_once = tf.function(allreduce.__call__, jit_compile=True, autograph=False)

    def clock() -> float:
        # Inside the learner's loop the direct sum costs no call from Python, so its clock leaves that out.
        return allreduce.direct.seconds if allreduce.direct else time.perf_counter()

    seconds = []
    for _ in range(repeats):
        started = clock()
        total = sum_once(summand)
        total[0].numpy()  # waits for a GPU
        seconds.append(clock() - started)
        is_correct &= np.array_equal(total, expected)
    return float(np.median(seconds)) if is_correct else None


@contextlib.contextmanager
def _time_limit(rank: int) -> Iterator[None]:
    """Ends the process if the block takes too long, because NCCL and MPI wait for ever and cannot be interrupted."""

    def give_up() -> None:
        message = f"error: The allreduce did not end within {_LIMIT_SECONDS} s on rank {rank}.\n{_CURE}"
        print(message, file=sys.stderr, flush=True)
        os._exit(1)

    timer = threading.Timer(_LIMIT_SECONDS, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def main() -> None:
    try:
        ranks = Ranks(detect_launcher())
        if ranks.size == 1:
            raise JobError("An allreduce needs two ranks. Start this with: horovodrun -np 2")
        measurement = measure_allreduce(ranks, claim_device(ranks.local_rank, 1))
    except ReportedError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        os._exit(1)
    if ranks.rank == 0:
        print(json.dumps(measurement))


if __name__ == "__main__":
    main()
