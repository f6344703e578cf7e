"""What a job holds after loading a dataset."""

from dataclasses import replace

import numpy as np
import pytest

from hvd_rl.datasets.dataset import Dataset, Part
from hvd_rl.datasets.episodes.steps import Steps, block_of, spans_of
from hvd_rl.datasets.guards import Unreadable
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.spaces.box_actions import box_action
from hvd_rl.datasets.spaces.reconcile import DatasetFacts, Measurements, PolicyFacts, reconcile
from hvd_rl.datasets.values import checked_block
from hvd_rl.replay import offline_data
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec
from tests.support.logs import loaded

SPEC = ObservationSpec((Field((), (), "float32"),))


def block_with(propensities):
    """Returns two episodes. The second is cut short, so its last row is only an observation."""
    rows = np.arange(5)
    steps = Steps((rows * 1.0,), rows % 2, rows * 10.0, propensities=np.array(propensities))
    block = block_of(["a", "b"], steps, spans_of(rows == 1, rows < 0), Notes())
    return checked_block(block, SPEC, ActionSpec(2))


def serve(monkeypatch, *blocks):
    """Makes every path open as a dataset of these blocks."""
    dataset = Dataset("", SPEC, ActionSpec(2), [Part(lambda: iter(blocks), 2)], "fingerprint", [])
    monkeypatch.setattr(offline_data, "open_with", lambda *_, **__: dataset)


@pytest.mark.parametrize("budget", [1, 1e-9])
def test_a_propensity_is_on_the_row_that_its_action_led_to_and_not_in_the_replay_buffer(
    monkeypatch, tmp_path, budget
):
    serve(monkeypatch, block_with([0.125, 0.25, 0.5, 1, 0.75]))
    for _ in ("decoded", "from the cache"):
        data = loaded("log", memory_budget_gb=budget, cache_folder=str(tmp_path))
        assert data.shard.on_disk == (budget < 1)
        assert data.shard.arrays["reward"].tolist() == [0, 0, 0, 10, 0, 20, 30]
        assert data.shard.arrays["propensity"].tolist() == [0, 0, 0.125, 0.25, 0, 0.5, 1]
        assert "propensity" not in data.buffer(1).arrays


def test_propensities_that_only_some_episodes_have_are_not_used(monkeypatch, capsys):
    block = block_with([0.5] * 5)
    serve(monkeypatch, block, replace(block, propensities=None))
    assert "propensity" not in loaded("log").shard.arrays
    assert "2 of 4 episodes lack the behaviour policy's action probabilities" in "".join(capsys.readouterr())


@pytest.mark.parametrize("wrong", [0, -0.5, 1.01, np.nan])
def test_a_propensity_is_above_0_and_at_most_1(wrong):
    with pytest.raises(Unreadable, match=f"step 2: the propensity holds {float(wrong)}"):
        block_with([1, 1, float(wrong), 1, 1])


def test_the_range_of_box_actions_is_that_of_all_shards_of_which_some_may_be_empty():
    shards = [
        {"kind": np.array([0, 1]), "action": np.float32([[0], [3.5]])},
        {"kind": np.array([0]), "action": np.float32([[0]])},
        {"kind": np.array([0, 2]), "action": np.float32([[0], [7]])},
    ]
    extent = offline_data.joint_extent([offline_data.shard_extent(shard) for shard in shards])
    dataset = DatasetFacts("log", SPEC, box_action(()), measured=Measurements(action_extent=extent))
    action = reconcile(None, dataset, PolicyFacts()).task.action
    assert (action.low, action.high) == ((3.5,), (7,))
