"""RLDS datasets from TFDS's own writer: splits, last steps and masks."""

import numpy as np
import pytest
import tensorflow_datasets as tfds

from hvd_rl import InputError, open_dataset
from tests.datasets.samples import steps_of


def write_splits(folder, splits=("train",), last_reward=0.0, mask_feature=None, masks=(None,) * 3):
    """Writes one episode of three steps for each split. In split n, the observations are 10n, 10n + 1 and 10n + 2."""
    step = {"observation": np.float32, "action": np.int64, "reward": np.float32, "is_terminal": np.bool_}
    if mask_feature is not None:
        step["info"] = {"action_mask": mask_feature}
    identity = tfds.core.DatasetIdentity("log", tfds.core.Version("1.0.0"), str(folder), "")
    features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(step)})
    writer = tfds.core.SequentialWriter(tfds.core.DatasetInfo(builder=identity, features=features), 10)
    writer.initialize_splits(list(splits))
    for number, split in enumerate(splits):
        steps = [
            {"observation": 10 * number + t, "action": t % 2, "reward": reward, "is_terminal": t == 2}
            | ({} if mask is None else {"info": {"action_mask": mask}})
            for t, (reward, mask) in enumerate(zip([1, 2, last_reward], masks, strict=True))
        ]
        writer.add_examples({split: [{"steps": steps}]})
    writer.close_all()
    return folder


def first_observations(path, **options):
    return [episode.observations[0][0] for episode in open_dataset(path, **options).episodes()]


@pytest.mark.parametrize(
    ("splits", "read"),
    [
        (["train", "test"], [0]),
        (["val_unseen", "train"], [10]),
        (["run_1", "run_2", "eval"], [0, 10]),
        (["test"], [0]),
    ],
)
def test_held_out_splits_are_not_trained_on(tmp_path, splits, read):
    assert first_observations(write_splits(tmp_path, splits)) == read
    assert open_dataset(tmp_path).warnings == []


@pytest.mark.parametrize("splits", [["train", "extra"], ["test", "validation"]])
def test_splits_whose_names_do_not_say_which_to_read_have_to_be_chosen(tmp_path, splits):
    with pytest.raises(InputError, match=f"dataset.splits={splits[0]}"):
        open_dataset(write_splits(tmp_path, splits))
    assert first_observations(tmp_path, splits=splits[1]) == [10]


def test_a_reward_on_a_last_step_needs_its_meaning_stated(tmp_path):
    with pytest.raises(InputError, match=r"record 0: its last step has a reward.*last_step=transition"):
        steps_of(write_splits(tmp_path, last_reward=100))
    assert steps_of(tmp_path, last_step="transition") == [(0, 0, 1, 1), (1, 1, 2, 2), (2, 0, 100, None)]
    assert steps_of(tmp_path, last_step="observation") == [(0, 0, 1, 1), (1, 1, 2, None)]


def test_nan_on_a_last_step_is_filler(tmp_path):
    assert steps_of(write_splits(tmp_path, last_reward=np.nan)) == [(0, 0, 1, 1), (1, 1, 2, None)]


MASKS = np.array([[1, 0], [0, 1], [1, 1]])
OPEN_LIST = tfds.features.Sequence(np.int64)


@pytest.mark.parametrize(
    ("feature", "masks"),
    [(tfds.features.Tensor(shape=(1, 2), dtype=np.int64), MASKS[:, None]), (OPEN_LIST, MASKS)],
    ids=["an extra axis", "an open length"],
)
def test_masks_in_a_steps_info_are_obeyed(tmp_path, feature, masks):
    (episode,) = open_dataset(write_splits(tmp_path, mask_feature=feature, masks=masks)).episodes()
    assert episode.masks.tolist() == MASKS.tolist()


@pytest.mark.parametrize(
    ("feature", "masks"),
    [(tfds.features.Text(), ["a"] * 3), (OPEN_LIST, [[0], [0, 1], [1]])],
    ids=["text", "ragged"],
)
def test_malformed_masks_are_refused_unless_ignored(tmp_path, feature, masks):
    with pytest.raises(InputError, match=r"no masks that can be read.*columns.ignore=\[action_mask\]"):
        steps_of(write_splits(tmp_path, mask_feature=feature, masks=masks))
    assert len(steps_of(tmp_path, columns={"ignore": "action_mask"})) == 2


@pytest.mark.parametrize(
    "option", [{"columns": {"reward": "profit"}}, {"one_step": True}, {"policy_id": "cat"}]
)
def test_a_setting_that_the_format_cannot_follow_is_refused(tmp_path, option):
    with pytest.raises(InputError, match="has no effect: it is only for"):
        open_dataset(write_splits(tmp_path), **option)
