"""Text keys, ignored keys and masks, in each format that can hold them."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow_datasets as tfds

from hvd_rl import InputError, open_dataset
from hvd_rl.datasets import guards
from tests.datasets.samples import SAMPLES
from tests.datasets.writers import write_hdf5, write_lines

# One episode of two steps, the last terminal.
SEEN = {"mission": ["leave"] * 3, "noise": [7.0, 8.0, 9.0], "x": [0.0, 1.0, 2.0]}
MASKS = [[1, 0, 1], [0, 1, 1], [1, 1, 1]]
STEPS = {"actions": [0, 1], "rewards": [1.0, 2.0]}
FLAT = {f"observations/{key}": values[:2] for key, values in SEEN.items()} | STEPS
FLAT |= {"terminals": [0, 1], "timeouts": [0, 0], "action_mask": MASKS[:2]}
MINARI = STEPS | {"terminations": [False, True], "truncations": [False, False]}


def hdf5(folder):
    write_hdf5(folder / "log.h5", FLAT)


def npz(folder):
    np.savez(folder / "log.npz", **FLAT)


def minari_metadata(folder):
    number = {"type": "Box", "shape": [], "dtype": "float64"}
    space = {"type": "Dict", "subspaces": {"mission": {"type": "Text"}, "noise": number, "x": number}}
    spaces = {"observation_space": space, "action_space": {"type": "Discrete", "n": 3}}
    (folder / "metadata.json").write_text(json.dumps({key: json.dumps(spaces[key]) for key in spaces}))


def minari_hdf5(folder):
    minari_metadata(folder)
    arrays = {f"observations/{key}": SEEN[key] for key in SEEN} | MINARI | {"infos/action_mask": MASKS}
    write_hdf5(folder / "main_data.hdf5", {f"episode_0/{key}": arrays[key] for key in arrays})


def minari_parquet(folder):
    minari_metadata(folder)
    nested = {"observations": pa.table(SEEN).to_pylist(), "infos": [{"action_mask": row} for row in MASKS]}
    (folder / "0").mkdir()
    padded = {key: values + values[:1] for key, values in MINARI.items()}
    pq.write_table(pa.table(nested | padded), folder / "0" / "part-0.parquet")


def rlds(folder):
    step = {"observation": {"mission": tfds.features.Text(), "noise": np.float32, "x": np.float32}}
    step |= {"action": np.int64, "reward": np.float32, "is_terminal": np.bool_}
    step["action_mask"] = tfds.features.Tensor(shape=(3,), dtype=np.int64)
    identity = tfds.core.DatasetIdentity("log", tfds.core.Version("1.0.0"), str(folder), "")
    features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(step)})
    writer = tfds.core.SequentialWriter(tfds.core.DatasetInfo(builder=identity, features=features), 10)
    steps = [
        {
            "observation": seen,
            "action": n % 2,
            "reward": (n + 1) % 3,
            "is_terminal": n == 2,
            "action_mask": MASKS[n],
        }
        for n, seen in enumerate(pa.table(SEEN).to_pylist())
    ]
    writer.initialize_splits(["train"])
    writer.add_examples({"train": [{"steps": steps}]})
    writer.close_all()


def rllib(folder):
    seen = pa.table(SEEN).to_pylist()
    batch = {"type": "SampleBatch", "obs": seen[:2], "new_obs": seen[1:], "terminateds": [False, True]}
    write_lines(folder / "log.json", [batch | STEPS])


WITH_MASKS = [hdf5, npz, minari_hdf5, minari_parquet, rlds]


@pytest.mark.parametrize("write", [*WITH_MASKS, rllib])
def test_text_is_refused_and_any_key_left_out_on_request(tmp_path, write):
    write(tmp_path)
    with pytest.raises(
        InputError, match=r"observation/mission is not an array of numbers.*ignore=\[mission\]"
    ):
        open_dataset(tmp_path)
    dataset = open_dataset(tmp_path, columns={"ignore": "mission"})
    assert [step.observation for step in dataset.transitions()] == [
        {"noise": 7, "x": 0},
        {"noise": 8, "x": 1},
    ]
    dataset = open_dataset(tmp_path, columns={"ignore": ["mission", "noise"]})
    assert [step[1:4] for step in dataset.transitions()] == [({"x": 0}, 0, 1), ({"x": 1}, 1, 2)]
    assert not dataset.warnings


@pytest.mark.parametrize("write", WITH_MASKS)
def test_masks_beside_the_observation_are_read_unless_ignored(tmp_path, write):
    write(tmp_path)
    dataset = open_dataset(tmp_path, columns={"ignore": "mission"})
    assert (dataset.masked, dataset.action_spec.count) == (True, 3)
    assert next(dataset.episodes()).masks.tolist() == MASKS
    dataset = open_dataset(tmp_path, columns={"ignore": ["mission", "action_mask"]})
    assert (dataset.masked, next(dataset.episodes()).masks) == (False, None)


def test_ignoring_an_absent_key_or_all_keys_is_refused(tmp_path):
    with pytest.raises(InputError, match="names speed"):
        open_dataset(SAMPLES / "sb3_cartpole", columns={"ignore": "speed"})
    npz(tmp_path)
    with pytest.raises(InputError, match="no key left"):
        open_dataset(tmp_path, columns={"ignore": ["x", "noise"]})


@pytest.mark.parametrize("sound_lines", [0, 1, 3])
def test_an_endless_line_of_json_is_refused_before_it_is_parsed(tmp_path, monkeypatch, sound_lines):
    monkeypatch.setattr(guards, "_MOST_JSON_BYTES", 1 << 20)
    rllib(tmp_path)
    file = tmp_path / "log.json"
    file.write_text(file.read_text() * sound_lines + '{"type": "SampleBatch", "obs": [' + "[]," * 400_000)
    with pytest.raises(InputError, match=f"line {sound_lines + 1} is longer than 1 MiB"):
        open_dataset(file)
