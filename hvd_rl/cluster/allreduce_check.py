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
from hvd_rl.cluster.tensorflow_import import import_tensorflow
from hvd_rl.errors import JobError, ReportedError

ON_TWO_LOCAL_RANKS = [
    *(sys.executable, "-m", "horovod.runner.launch", "--gloo", "--disable-cache", "-np", "2"),
    *("-H", "localhost:2", sys.executable, "-m", "hvd_rl.cluster.allreduce_check"),
]
LARGE_FLOATS = 2**21  # a little more than the Nature network's gradient
_LIMIT_SECONDS = 120
_CURE = (
    "Across hosts, name the interface that joins them: horovodrun --network-interface NAME. With NCCL, "
    "NCCL_DEBUG=INFO shows the cause, and `hvd-rl install-horovod --no-nccl` does without it."
)


class Measurement(NamedTuple):
    ranks: int
    way: str
    latency_seconds: float
    bytes_per_second: float  # the tensor's size over the time of its allreduce


def measure_allreduce(ranks: Ranks, placement: Placement) -> Measurement:
    """All ranks call this. The figures are the slowest rank's medians."""
    tf = import_tensorflow()
    with _time_limit(ranks.rank):
        allreduce = Allreduce(ranks, placement)
        way = allreduce.description
        try:
            with tf.device(placement.device):
                own = [
                    _time_sum(allreduce, ranks, 1, repeats=50),
                    _time_sum(allreduce, ranks, LARGE_FLOATS, repeats=8),
                ]
        except tf.errors.OpError as error:
            cause = error.message.strip().splitlines()[-1]
            raise _alone(f"The allreduce ({way}) failed on rank {ranks.rank}: {cause}\n{_CURE}") from None
        everyone = ranks.gather(own)
    if wrong := [str(rank) for rank, times in enumerate(everyone) if None in times]:
        raise JobError(
            f"The allreduce ({way}) gave a wrong sum on rank {', '.join(wrong)}. Do not train with it.\n"
            "On every host, run: hvd-rl install-horovod --rebuild --no-nccl"
        )
    small, large = np.max(everyone, axis=0).tolist()
    return Measurement(ranks.size, way, small, LARGE_FLOATS * 4 / large)


def _time_sum(allreduce: Allreduce, ranks: Ranks, floats: int, repeats: int) -> float | None:
    """The median time, or None if any sum is wrong."""
    tf = import_tensorflow()
    # Whole numbers that differ by rank and place, so that float32 sums are exact up to 2,000 ranks.
    ramp = np.arange(floats, dtype=np.float32) % 7 + 1
    expected = ramp * sum(range(ranks.size + 1))
    own = tf.identity(tf.constant(ramp * (ranks.rank + 1)))
    sum_once, right, direct = allreduce, True, allreduce.direct
    if direct:
        right = np.array_equal(allreduce(own), expected)  # as an op of its own, and from here on under XLA
        sum_once = tf.function(allreduce.__call__, jit_compile=True, autograph=False)
    # The direct sum runs inside the learner's loop, where it costs no call from Python. It has its own clock.
    clock = (lambda: direct.seconds) if direct else time.perf_counter
    seconds = []
    for _ in range(repeats):
        began = clock()
        total = sum_once(own)
        total[0].numpy()  # waits for a GPU
        seconds.append(clock() - began)
        right &= np.array_equal(total, expected)
    return float(np.median(seconds)) if right else None


def _alone(message: str) -> JobError:
    error = JobError(message)
    error.alone = True
    return error


@contextlib.contextmanager
def _time_limit(rank: int) -> Iterator[None]:
    """NCCL and MPI wait for ever, and cannot be interrupted."""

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
