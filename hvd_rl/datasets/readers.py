"""Which reader opens which format. Each is imported on first use, with the libraries that it needs."""

from pathlib import Path

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.discovery import Source
from hvd_rl.datasets.guards import reading
from hvd_rl.datasets.log import Log
from hvd_rl.datasets.recognition import Kind
from hvd_rl.specs.spaces import TaskSpec


def open_source(source: Source, settings: ReadingSettings, task: TaskSpec | None) -> Log:
    with reading(source.place):
        match source.kind:
            case Kind.RLDS:
                from hvd_rl.datasets.formats.rlds import open_rlds

                return open_rlds(source.place, source.files, settings)
            case Kind.DOPAMINE:
                from hvd_rl.datasets.formats.dopamine import open_dopamine

                return open_dopamine(source.place, source.files, settings)
            case Kind.MINARI:
                from hvd_rl.datasets.formats.minari import open_minari

                return open_minari(source.place, source.files)
            case Kind.HDF5:
                return _open_hdf5_log(source.place, settings)
            case Kind.NPZ:
                from hvd_rl.datasets.formats.npz import open_npz

                return open_npz(source.place, settings)
            case Kind.SB3:
                from hvd_rl.datasets.formats.sb3 import open_sb3

                return open_sb3(source.place, settings)
            case Kind.RLLIB:
                from hvd_rl.datasets.formats.rllib import open_rllib

                return open_rllib(source.files, settings)
            case Kind.TABLE:
                from hvd_rl.datasets.tables.reader import open_tables

                return open_tables(source.files, settings, task)


def _open_hdf5_log(file: Path, settings: ReadingSettings) -> Log:
    from hvd_rl.datasets.codecs.hdf5 import member, open_hdf5
    from hvd_rl.datasets.formats.d3rlpy import is_d3rlpy, open_d3rlpy
    from hvd_rl.datasets.formats.flat import D4RL_KEYS, open_d4rl, require_d4rl_keys

    root = open_hdf5(file)
    if is_d3rlpy(root):
        return open_d3rlpy(file, root)
    if "episode_0" in root:
        from hvd_rl.datasets.formats.minari import open_minari_hdf5

        return open_minari_hdf5(file)
    require_d4rl_keys(list(root))
    arrays = {key: member(root, key) for key in D4RL_KEYS if key in root}
    return open_d4rl(file, arrays, settings.time_limit_steps)
