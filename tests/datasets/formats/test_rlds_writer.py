"""What `write_rlds` writes is read back the same, by this package and by TFDS."""

import json

import numpy as np
import pytest

from hvd_rl import InputError, open_dataset
from hvd_rl.cluster.tensorflow_import import import_tensorflow
from hvd_rl.datasets.formats.rlds import writer as rlds_writer
from hvd_rl.datasets.formats.rlds.writer import write_rlds
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.spaces import ActionSpec, Feature, Field, ObservationSpec, TaskSpec

NESTED = TaskSpec(
    ObservationSpec(
        (
            Field(("a/b",), (2,), "float64"),
            Field(("camera",), (6, 5, 3), "uint8"),
            Field(("grey",), (6, 5, 1), "uint8"),
            Field(("grid",), (10, 10, 4), "bool"),
            Field(("pair", 0), (), "int64", (5,), (-2,)),
            Field(("pair", 1), (3,), "float32"),
            Field(("screen",), (12, 12), "uint8", high=3),
        )
    ),
    ActionSpec(3, start=-1),
    masked=True,
)
TABLE = TaskSpec(
    ObservationSpec((Field((), (3,), "float32"),), (Feature("stock"), Feature("shop", ("nord", "süd")))),
    ActionSpec(2, labels=("hold", "order")),
)


def episodes_for(task):
    random = np.random.default_rng(0)
    for name, steps, terminated, truncated, lead in [
        (7, 4, True, False, 0),
        ("7", 1, False, True, 0),
        ("säule", 5, False, False, 2),
    ]:
        yield Episode(
            name,
            tuple(
                (random.random((steps + 1, *field.shape)) * 2).astype(field.dtype)
                for field in task.observation.fields
            ),
            random.integers(task.action.count, size=steps) + task.action.start,
            random.random(steps, np.float32),
            terminated,
            truncated,
            random.random((steps + 1, task.action.count)) < 0.7 if task.masked else None,
            lead,
        )


@pytest.mark.parametrize("task", [NESTED, TABLE])
def test_reading_back_gives_the_same_spec_and_episodes(tmp_path, task):
    write_rlds(tmp_path / "out", episodes_for(task), task, frame_stack=4)
    dataset = open_dataset(tmp_path / "out")
    assert TaskSpec(dataset.observation_spec, dataset.action_spec, dataset.masked) == task
    assert (dataset.frame_stack, dataset.warnings) == (4, [])
    for read, written in zip(dataset.episodes(), episodes_for(task), strict=True):
        np.testing.assert_equal(vars(read), vars(written))


def test_tfds_reads_every_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(rlds_writer, "_SHARD_BYTES", 1)
    write_rlds(tmp_path / "out", episodes_for(NESTED), NESTED)
    assert len(list((tmp_path / "out").glob("*-of-00003"))) == 3
    import_tensorflow()
    import tensorflow_datasets as tfds

    builder = tfds.builder_from_directory(str(tmp_path / "out"))
    for read, written in zip(builder.as_dataset(split="train"), episodes_for(NESTED), strict=True):
        steps = next(read["steps"].batch(100).as_numpy_iterator())
        assert read["episode_id"].numpy().decode() == str(written.id)
        seen = steps["observation"]
        leaves = [seen[key] for key in ("a%2Fb", "camera", "grey", "grid")]
        np.testing.assert_equal([*leaves, *seen["pair"].values(), seen["screen"]], list(written.observations))
        np.testing.assert_equal(steps["action"][:-1], written.actions)
        np.testing.assert_equal(steps["reward"][:-1], written.rewards)
        assert steps["is_terminal"].tolist() == [False] * len(written.actions) + [written.terminated]
        assert steps["discount"][-2] == (not written.terminated)


def test_a_failure_leaves_nothing_behind(tmp_path):
    def failing():
        yield from episodes_for(TABLE)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_rlds(tmp_path / "out", failing(), TABLE)
    with pytest.raises(InputError, match="no episodes"):
        write_rlds(tmp_path / "out", [], TABLE)
    assert list(tmp_path.iterdir()) == []


def test_an_empty_folder_is_used_and_a_full_one_refused(tmp_path):
    write_rlds(tmp_path, episodes_for(TABLE), TABLE)
    with pytest.raises(InputError, match="already exists"):
        write_rlds(tmp_path, episodes_for(NESTED), NESTED)
    assert open_dataset(tmp_path).action_spec == TABLE.action


def test_a_sidecar_of_another_version_is_refused(tmp_path):
    write_rlds(tmp_path, episodes_for(TABLE), TABLE)
    sidecar = tmp_path / "hvd_rl.json"
    sidecar.write_text(json.dumps(json.loads(sidecar.read_text()) | {"version": 2}))
    with pytest.raises(InputError, match=r"hvd_rl\.json: has version 2"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("action", "values"),
    [
        (ActionSpec(2, shape=(2,), low=(-1, -1), high=(1, 1)), [[0.5, -0.25]]),
        (ActionSpec(5, shape=(2,), counts=(2, 3), starts=(0, 1)), [[1, 3]]),
    ],
)
def test_tfds_reads_vector_actions(tmp_path, action, values):
    episode = Episode(0, (np.zeros((2, 3), np.float32),), np.array(values), np.ones(1, np.float32), True)
    write_rlds(tmp_path, [episode], TaskSpec(TABLE.observation, action))
    import_tensorflow()
    import tensorflow_datasets as tfds

    (read,) = tfds.builder_from_directory(str(tmp_path)).as_dataset(split="train")
    assert [step["action"].numpy().tolist() for step in read["steps"]] == [*values, [0, 0]]
