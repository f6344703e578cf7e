"""Run under a launcher: exits with an error unless an allreduce gives the known sum."""

import sys

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.launcher import detect_launcher


def main() -> None:
    ranks = Ranks(detect_launcher())
    ramp = np.arange(1000, dtype=np.float32)
    total = np.asarray(ranks.sum(ramp * (ranks.rank + 1)))
    if ranks.size < 2 or not np.array_equal(total, ramp * sum(range(ranks.size + 1))):
        sys.exit(f"error: the allreduce over {ranks.size} ranks gave a wrong sum on rank {ranks.rank}")


if __name__ == "__main__":
    main()
