"""Self-play's snapshots as named arrays, beside the other weights in a checkpoint or a policy file."""

from collections.abc import Mapping

import numpy as np

from hvd_rl.networks.weights import Weights

Snapshots = Mapping[int, Weights]  # by the env step at which each was taken, oldest first

_PREFIX = "snapshot/"


def snapshot_arrays(snapshots: Snapshots) -> dict[str, np.ndarray]:
    return {
        f"{_PREFIX}{step}/{name}": array
        for step, weights in snapshots.items()
        for name, array in weights.items()
    }


def split_snapshots(arrays: Weights) -> tuple[Snapshots, Weights]:
    """Returns the snapshots among these arrays, and all other arrays."""
    snapshots: dict[int, dict[str, np.ndarray]] = {}
    others = {}
    for key, array in arrays.items():
        if key.startswith(_PREFIX):
            step, _, name = key.removeprefix(_PREFIX).partition("/")
            snapshots.setdefault(int(step), {})[name] = array
        else:
            others[key] = array
    return dict(sorted(snapshots.items())), others
