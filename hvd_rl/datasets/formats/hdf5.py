"""Tells apart the layouts that an HDF5 file may have."""

from functools import partial

import h5py

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.codecs.hdf5 import child, member, open_root
from hvd_rl.datasets.discovery import Source
from hvd_rl.datasets.formats.arrays import open_arrays
from hvd_rl.datasets.formats.d3rlpy import open_d3rlpy
from hvd_rl.datasets.formats.episode_groups import episode_groups
from hvd_rl.datasets.log import Log
from hvd_rl.datasets.schema.arrays import ArrayFile


def open_hdf5(source: Source, settings: ReadingSettings) -> Log | list[Log]:
    file = source.place
    root = open_root(file)
    if "num_episodes" in root or "discrete_action" in root:
        return open_d3rlpy(file, root, settings)
    if "episode_0/terminations" in root or "episode_0/truncations" in root:
        from hvd_rl.datasets.formats.minari import open_minari_hdf5  # which imports Arrow and Pillow

        return open_minari_hdf5(file)
    flat = ArrayFile(file, list(root), partial(member, root), partial(_shape, root))
    return open_arrays(episode_groups(file, root, settings) or flat, settings)


def _shape(root: h5py.File, key: str) -> tuple[int, ...] | None:
    node = child(root, key) if key in root else None
    return node.shape if isinstance(node, h5py.Dataset) and node.dtype.kind in "biuf" else None
