"""Tells apart the layouts that an HDF5 file may have."""

from functools import partial

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.codecs.hdf5 import member, open_root
from hvd_rl.datasets.discovery import Source
from hvd_rl.datasets.formats.arrays import open_arrays
from hvd_rl.datasets.formats.d3rlpy import open_d3rlpy
from hvd_rl.datasets.log import Log


def open_hdf5(source: Source, settings: ReadingSettings) -> Log:
    file = source.place
    root = open_root(file)
    if "num_episodes" in root or "discrete_action" in root:
        return open_d3rlpy(file, root)
    if "episode_0" in root:
        from hvd_rl.datasets.formats.minari import open_minari_hdf5  # which imports Arrow and Pillow

        return open_minari_hdf5(file)
    return open_arrays(file, list(root), partial(member, root), settings)
