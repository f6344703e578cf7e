"""Pickles are read as data, and nothing in them is run."""

import collections
import os
import pickle

import numpy as np
import pytest

from hvd_rl import InputError, open_dataset
from hvd_rl.datasets.codecs.pickles import ArrayPickles, load_pickle
from hvd_rl.datasets.guards import Unreadable
from tests.datasets.samples import copy_of
from tests.datasets.writers import packed, write_gzip, write_lines


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", range(6))
def test_plain_data_comes_back_under_every_protocol(protocol):
    grid = np.arange(6, dtype=">i4").reshape(2, 3)
    data = {
        "twice": [grid, grid],
        "columns": np.asfortranarray(grid),
        "channels": np.arange(24.0).reshape(2, 3, 4).transpose(1, 2, 0),
        "scalars": (np.float32(1.5), np.True_, None, "é", 2**70, -0.25),
        "ordered": collections.OrderedDict(a=1),
    }
    loaded = load_pickle(pickle.dumps(data | {"set": {np.int64(7)}}, protocol))
    np.testing.assert_equal(loaded, data | {"set": [7]})


@pytest.mark.parametrize("where", ["dopamine", "rllib", "sb3"])
def test_a_callable_in_a_dataset_is_not_run(where, tmp_path):
    payload = MakesFolder(tmp_path / "ran")
    path = tmp_path / "log"
    if where == "dopamine":
        path = copy_of("dopamine_cartpole", tmp_path)
        write_gzip(path / "episode_end_indices_ckpt.0.gz", pickle.dumps(payload))
    elif where == "rllib":
        write_lines(
            path, [{"obs": packed(payload), "new_obs": [0], "actions": 0, "rewards": 0, "dones": True}]
        )
    else:
        path.write_bytes(pickle.dumps(["ReplayBuffer", payload]))
    with pytest.raises(InputError, match=r"not a set|not numbers|not a Stable"):
        list(open_dataset(path).episodes())
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pickle.dumps(np.array([{}], object)), "array of objects"),
        (b"\x80\x05\x96" + (1 << 50).to_bytes(8, "little"), "claims 1,125,899,906,842,624 more bytes"),
        (b"\x80\x02\x82\x01.", "uses EXT1"),
    ],
)
def test_what_is_not_plain_data_is_refused(data, message):
    with pytest.raises(Unreadable, match=message):
        load_pickle(data)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_like_arrays_in_a_row_each_keep_their_own_values(protocol):
    pickles = ArrayPickles()
    grid = np.arange(6, dtype="f4").reshape(2, 3)
    forms = grid, np.asfortranarray(grid), grid.reshape(3, 2), grid.astype("i4"), grid.astype(">f4")
    arrays = [(form + shift).astype(form.dtype) for form in forms for shift in (0, 7)]
    loaded = [pickles.load(pickle.dumps(array, protocol)) for array in arrays]
    assert [array.tolist() for array in loaded] == [array.tolist() for array in arrays]
