"""RLlib's logs of steps and of episodes."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hvd_rl import InputError, open_dataset
from tests.datasets.samples import SAMPLES, digest_of, expected, steps_of
from tests.datasets.writers import packed, write_lines


def rows(episode, length):
    return [
        {
            "eps_id": episode,
            "obs": [t + 0.0],
            "new_obs": [t + 1.0],
            "actions": t % 2,
            "rewards": t / 2,
            "dones": t == length - 1,
        }
        for t in range(length)
    ]


def batch(steps):
    return {"type": "SampleBatch"} | {key: [step[key] for step in steps] for key in steps[0]}


def test_episodes_are_joined_across_files_and_envs(tmp_path):
    mixed = [row for pair in zip(rows("a", 4), rows("b", 4), strict=True) for row in pair]
    write_lines(tmp_path / "output-2.json", [batch(mixed[:3])])
    write_lines(tmp_path / "output-10.json", mixed[3:])
    episodes = [
        (episode.id, episode.observations[0].ravel().tolist())
        for episode in open_dataset(tmp_path).episodes()
    ]
    assert episodes == [("a", [0, 1, 2, 3, 4]), ("b", [0, 1, 2, 3, 4])]


def test_one_policy_of_several_must_be_chosen(tmp_path):
    policies = {"cat": batch(rows(0, 1)), "mouse": batch(rows(0, 2))}
    file = write_lines(tmp_path / "log.json", [{"type": "MultiAgentBatch", "policy_batches": policies}])
    with pytest.raises(InputError, match=r"policies cat, mouse. Choose one with dataset.policy_id"):
        open_dataset(file)
    assert steps_of(file, policy_id="mouse") == [([0], 0, 0, [1]), ([1], 1, 0.5, None)]


def test_packed_dict_observations_are_read(tmp_path):
    both = {
        "obs": packed({"x": np.array([[0.0], [1.0]])}),
        "new_obs": packed({"x": np.array([[1.0], [2.0]])}),
    }
    dataset = open_dataset(write_lines(tmp_path / "log.json", [batch(rows(0, 2)) | both]))
    assert [step.next_observation["x"].tolist() for step in dataset.transitions()] == [[1], [2]]


def test_ray_tensors_get_their_shape_from_the_metadata(tmp_path):
    table = pa.Table.from_pylist([rows(0, 1)[0] | {"obs": [0.0, 1, 2, 3, 4, 5], "new_obs": [0.0] * 6}])
    tensor = {"ARROW:extension:name": "ray.data.arrow_tensor_v2", "ARROW:extension:metadata": "[2, 3]"}
    schema = pa.schema(
        [field.with_metadata(tensor) if "obs" in field.name else field for field in table.schema]
    )
    pq.write_table(table.cast(schema), tmp_path / "log.parquet")
    assert steps_of(tmp_path)[0][0] == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("name", ["rllib_parquet_columns_cartpole_lz4", "rllib_parquet_episodes_shaped"])
def test_rows_that_a_later_folder_repeats_count_once(tmp_path, name):
    table = pq.read_table(next((SAMPLES / name).rglob("*.parquet")))
    for count in (1, 2, 3):
        folder = tmp_path / f"run-000001-0000{count}"
        folder.mkdir()
        pq.write_table(table[: len(table) * count // 3], folder / "0.parquet", row_group_size=7)
    assert digest_of(tmp_path) == expected(name)["recoverable"]["digest"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": [[0.5, 1]] * 2}, r"line 2: has actions of shape \[2\], after \[\]"),
        ({"actions": [0]}, "line 2: has 1 of `actions` for 2 rewards"),
        ({"obs": [[0.0]] * 3}, "line 2: has 3 of `obs` for 2 rewards"),
        ({"rewards": [None, 1]}, "line 2: rewards holds values that are missing"),
    ],
)
def test_a_wrong_batch_is_refused_by_line(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        steps_of(write_lines(tmp_path / "log.json", [batch(rows(0, 2)), batch(rows(1, 2)) | change]))


@pytest.mark.parametrize("size", [1, 3])
def test_batches_of_any_size_between_blank_lines_all_count(tmp_path, size):
    steps = [step for episode in range(40) for step in rows(episode, 6)]
    batches = [batch(steps[start : start + size]) for start in range(0, len(steps), size)]
    for columns in batches:
        columns |= {key: packed(np.array(columns[key])) for key in ("obs", "new_obs")}
    file = write_lines(tmp_path / "log.json", batches)
    file.write_text(file.read_text().replace("\n", "\n\n"))
    assert (
        steps_of(file, episode_end="terminated")
        == [([t], t % 2, t / 2, [t + 1] if t < 5 else None) for t in range(6)] * 40
    )


def test_a_wrong_one_among_batches_of_one_step_is_refused_by_line(tmp_path):
    batches = [batch([step]) for step in rows(0, 5)]
    batches[3]["rewards"] = [None]
    with pytest.raises(InputError, match="line 4: rewards holds values that are missing"):
        steps_of(write_lines(tmp_path / "log.json", batches))
