"""Two ranks sum tensors of unequal shapes. Then rank 1 leaves, and rank 0 goes on with collectives."""

import os

from hvd_rl.cluster.collectives import Allreduce, Ranks
from hvd_rl.cluster.devices import claim_device
from hvd_rl.cluster.launcher import detect_launcher
from hvd_rl.cluster.tensorflow_import import tf
from tests.programs.result import hand_over


def failure_of(collective):
    try:
        with ranks.naming_lost_peers():
            collective()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    ranks = Ranks(detect_launcher(), direct_sum=False)
    allreduce = tf.function(Allreduce(ranks, claim_device(0, 1)).__call__, autograph=False)
    failures = [failure_of(lambda: allreduce(tf.ones(8 + ranks.rank)))]
    ranks.gather(None)
    if ranks.rank == 0:
        failures.append(failure_of(lambda: ranks.gather(None)))
        failures.append(failure_of(lambda: allreduce(tf.ones(8))))
        failures.append(failure_of(lambda: ranks.gather(None)))
        hand_over(failures)
    os._exit(0)  # Horovod's own exit would wait for the other rank
