"""Sums known arrays directly, and hands over what each rank found. Its argument names each rank's host.

Ranks whose hosts differ are joined by the ring, over loopback.
"""

import functools
import hashlib
import sys

import numpy as np

from hvd_rl.cluster import direct
from hvd_rl.cluster.collectives import Allreduce, Ranks
from hvd_rl.cluster.devices import claim_device
from hvd_rl.cluster.launcher import detect_launcher
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.errors import JobError
from tests.programs.result import hand_over

# Fewer elements than ranks, more than a slot holds, and more than two hosts swap whole.
COUNTS = (1, 2, 70_001, 300_007)


def values_of(rank, count, dtype=np.float32):
    """They are of such different sizes that the order of addition shows. The first is denormal."""
    generator = np.random.default_rng([rank, count])
    values = (generator.normal(size=count) * 10.0 ** generator.integers(-6, 6, count)).astype(dtype)
    values[0] = np.finfo(dtype).smallest_subnormal * (rank + 1)
    return values


def in_rank_order(arrays):
    return functools.reduce(np.add, arrays)


def compiled(function, xla):
    return tf.function(function, autograph=False, jit_compile=xla)


def sums(ranks):
    """For each array and each way to run: a digest, whether it is the sum in rank order, and whether it is near."""
    found = {}
    for count, dtype in [*((count, np.float32) for count in COUNTS), (70_001, np.float64)]:
        arrays = [values_of(rank, count, dtype) for rank in range(ranks.size)]
        wanted, rounding = in_rank_order(arrays), ranks.size * np.finfo(dtype).eps * sum(map(np.abs, arrays))
        for way, function in [("op", ranks.direct.sum), ("xla", compiled(ranks.direct.sum, True))]:
            total = function(tf.constant(arrays[ranks.rank])).numpy()
            found[f"{count} {dtype.__name__} {way}"] = {
                "digest": hashlib.sha256(total).hexdigest(),
                "in rank order": total.tobytes() == wanted.tobytes(),
                "near": bool((np.abs(total - wanted) <= rounding).all()),
            }
    return found


def digests_of_gloo(ranks):
    allreduce = Allreduce(Ranks(detect_launcher(), direct_sum=False), claim_device(0))
    totals = {count: allreduce(tf.constant(values_of(ranks.rank, count))).numpy() for count in COUNTS}
    return allreduce.way, {count: hashlib.sha256(total).hexdigest() for count, total in totals.items()}


def independent_sums_in_a_loop(ranks, xla):
    """Nothing but the program's order relates the two sums, and the ranks have their inputs ready in other orders."""

    def late(value):
        matrix = tf.fill([128, 128], value)
        return tf.reduce_max(matrix @ matrix @ matrix) * 0 + value

    def body(turn, first, second):
        ones, hundreds = tf.cast(turn + 1, tf.float32), tf.cast(100 * (turn + 1), tf.float32)
        ones, hundreds = (late(ones), hundreds) if ranks.rank % 2 else (ones, late(hundreds))
        return turn + 1, first + ranks.direct.sum(ones), second + ranks.direct.sum(hundreds)

    def loop(turns):
        return tf.while_loop(lambda turn, *_: turn < turns, body, (0, 0.0, 0.0))[1:]

    return [float(total) for total in compiled(loop, xla)(tf.constant(50))]


def rows(ranks):
    """The host's ranks each sum their rows of a matrix whose rows they cannot share equally, and join them again."""
    exchange, matrix = ranks.direct, np.arange(1001 * 300, dtype=np.float32).reshape(1001, 300)

    def through_rows(tensor):
        part = exchange.sum_rows(tensor)
        return exchange.join_rows(part, 1001) if len(exchange.host) > 1 else part

    return np.array_equal(
        compiled(through_rows, True)(matrix * (ranks.rank + 1)), matrix * sum(range(ranks.size + 1))
    )


def out_of_step(ranks):
    try:
        with ranks.naming_lost_peers():
            ranks.direct.sum(tf.ones(8 + ranks.rank))
    except JobError as error:
        return str(error)


if __name__ == "__main__":
    hosts, launcher = sys.argv[1], detect_launcher()
    direct.host_identity = lambda: hosts[launcher.rank]
    ranks = Ranks(launcher)
    claim_device(0, 2)
    found = {
        "description": ranks.direct.description,
        "sums": sums(ranks),
        "gloo": digests_of_gloo(ranks),
        "loops": [independent_sums_in_a_loop(ranks, xla) for xla in (False, True)],
        "rows": rows(ranks),
        "lengths": [len(text) for text in ranks.gather("x" * 200_000 * ranks.rank)],
    }
    found["out of step"] = out_of_step(ranks) if len(set(hosts)) == 1 else None
    hand_over(Ranks(launcher, direct_sum=False).gather(found))
