"""Times the direct sum and Horovod's negotiated one between two test hosts, each inside a loop as a job runs it.

    python benchmarks/sum_between_hosts.py [--floats 70000]

The hosts are network namespaces of this machine, so it needs root, iproute2 and sshd.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import machine, spread

from hvd_rl.cluster.collectives import Allreduce, Ranks
from hvd_rl.cluster.devices import claim_device
from hvd_rl.cluster.launcher import detect_launcher
from hvd_rl.cluster.scheduling import batch_scheduling
from hvd_rl.cluster.tensorflow_import import tf

SUMS, TURNS = 200, 9


def looped(allreduce: Allreduce, floats: int, ranks: int) -> Callable[[], float]:
    """Returns a function that gives the seconds of one sum."""

    def loop(count: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        def body(turn: tf.Tensor, values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return turn + 1, allreduce(values) / ranks

        return tf.while_loop(lambda turn, _: turn < count, body, (0, values), parallel_iterations=1)[1]

    compiled = tf.function(loop, autograph=False, jit_compile=bool(allreduce.direct))

    def seconds() -> float:
        began = time.perf_counter()
        if not (compiled(tf.constant(SUMS), tf.ones(floats)).numpy() == 1).all():
            sys.exit(f"{allreduce.way}: a wrong sum")
        return (time.perf_counter() - began) / SUMS

    return seconds


def measure(floats: int) -> None:
    jobs = [Ranks(detect_launcher(), direct_sum=direct) for direct in (True, False)]
    placement = claim_device(None, 1)
    ways = [Allreduce(ranks, placement) for ranks in jobs]
    loops = [looped(way, floats, jobs[0].size) for way in ways]
    with batch_scheduling([]):  # as in a job
        direct, negotiated = np.array([[loop() for loop in loops] for _ in range(1 + TURNS)])[1:].T
    if jobs[0].rank == 0:
        print(f"{floats:,} floats, {ways[0].way}: {spread(direct * 1e3)} ms")
        print(
            f"{ways[1].way}: {spread(negotiated * 1e3)} ms; direct takes {spread(direct / negotiated)} of that"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--floats", type=int, default=70_000)
    floats = parser.parse_args().floats
    if detect_launcher():
        measure(floats)
        return
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from tests.cluster.hosts import some_hosts

    print(machine(), flush=True)
    with tempfile.TemporaryDirectory(prefix="hvd-rl-") as name, some_hosts(Path(name)) as (first, _):
        program = [sys.executable, Path(__file__).resolve(), "--floats", floats]
        with first.start("horovodrun", "-np", 2, "-H", "alpha:1,beta:1", *program) as job:
            job.finish()
    print(job.out.replace("[0]<stdout>:", ""), end="")
    sys.exit(job.err if job.status else 0)


if __name__ == "__main__":
    main()
