"""A damaged file gives one message or a read. Nothing else may come out of a reader."""

import random

import pytest

from hvd_rl import InputError, open_dataset
from tests.datasets.damage import blank, corrupt, cut, digests_after, replace
from tests.datasets.samples import copy_of, digest_of

CHECKSUMMED = ["dopamine_cartpole_wrapped", "d4rl_hdf5_cartpole_next", "rlds_envlogger_shaped_dictzlib"]
# A changed digit of a stored number is just another number in these.
UNPROTECTED = [
    "d3rlpy_v0_shaped",
    "d3rlpy_v1_cartpole",
    "d3rlpy_v2_shaped",
    "minari_arrow_cartpole",
    "minari_hdf5_pong_jpeg",
    "minari_parquet_cartpole",
    "rllib_json_cartpole_lz4",
    "rllib_parquet_columns_cartpole_lz4",
    "rllib_parquet_episodes_shaped",
    "sb3_cartpole",
]


@pytest.mark.parametrize("name", CHECKSUMMED + UNPROTECTED)
def test_a_file_that_is_cut_short_is_never_read_as_less_data(name, tmp_path):
    folder = copy_of(name, tmp_path)
    assert digests_after(cut, folder, 15) <= {digest_of(folder)}


@pytest.mark.parametrize("damage", [corrupt, blank])
@pytest.mark.parametrize("name", CHECKSUMMED + UNPROTECTED)
def test_changed_bytes_give_a_message_or_a_read(name, damage, tmp_path):
    folder = copy_of(name, tmp_path)
    digests = digests_after(damage, folder, 15)
    if name in CHECKSUMMED:
        assert digests <= {digest_of(folder)}


@pytest.mark.parametrize("damage", [cut, corrupt])
def test_a_damaged_array_record_is_refused(damage, tmp_path):
    folder = copy_of("rlds_rlu_atari_pong_arrayrecord", tmp_path)
    (shard,) = folder.rglob("*checkpoint_01*")
    original = shard.read_bytes()
    used = len(original.rstrip(b"\0")) // 8  # the rest is mostly padding
    rest = b"" if damage is cut else original[used:]
    replace(shard, damage(original[:used], random.Random(0)) + rest)
    with pytest.raises(InputError, match="checkpoint_01"):
        list(open_dataset(shard).episodes())


def test_a_blanked_hdf5_heap_is_refused_instead_of_walked_for_ever(tmp_path):
    (file,) = copy_of("minari_hdf5_pong_jpeg", tmp_path).rglob("*.hdf5")
    data = file.read_bytes()
    entry = data.rindex(b"GCOL") + 16
    file.write_bytes(data[:entry] + bytes(16) + data[entry + 16 :])
    with pytest.raises(InputError, match="episode_0: is damaged near byte"):
        digest_of(file)
