"""The bounds and the units of a log's Box actions, once a job has loaded them."""

import numpy as np
import pytest
from gymnasium import spaces

from hvd_rl import InputError
from hvd_rl.datasets.spaces.reconcile import EnvFacts, PolicyFacts, reconcile
from hvd_rl.envs.space_reading import action_spec
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.specs.rows import row_columns
from hvd_rl.specs.spaces import Field, ObservationSpec, TaskSpec
from tests.datasets.samples import SAMPLES
from tests.datasets.writers import write_lines
from tests.support.logs import loaded


def env_with(space):
    return TaskSpec(ObservationSpec((Field((), (), "float32"),)), action_spec(space))


def box(low, high):
    return env_with(spaces.Box(np.float32(low), np.float32(high)))


@pytest.fixture
def log(tmp_path):
    def write(actions, **more):
        ones = np.ones(len(actions))
        arrays = {"obs": ones, "rewards": ones, "terminals": ones, "timeouts": 0 * ones}
        np.savez(tmp_path / "log.npz", actions=actions, **arrays, **more)
        return tmp_path / "log.npz"

    return write


def actions_in(arrays):
    assert arrays["action"].dtype == np.float32
    return arrays["action"][arrays["kind"] > 0].tolist()


def buffer_actions(data):
    return actions_in(data.buffer(1).arrays)


def test_with_no_other_word_the_bounds_are_the_range_of_the_data_and_never_meet(log):
    data = loaded(log([[[3.5, 0], [100, -2]], [[7, 0], [100, -1]]]))
    assert buffer_actions(data) == [[3.5, 0, 100, -2], [7, 0, 100, -1]]
    assert data.task.action.shape == (2, 2)
    assert data.task.action.low == pytest.approx((3.5, -1e-4, 99.99, -2))
    assert data.task.action.high == pytest.approx((7, 1e-4, 100.01, -1))


def test_the_data_fills_in_only_the_bounds_that_the_dataset_leaves_infinite():
    data = loaded(SAMPLES.parent / "continuous/minari_arrow")
    last = [action[3] for action in buffer_actions(data)]
    assert (data.task.action.low, data.task.action.high) == ((-2, 0, 1, min(last)), (2, 10, 3, max(last)))


def test_normalized_actions_and_their_densities_are_stretched_to_the_envs_bounds(log, capsys):
    file = log([[-1, 0.5], [0.25, 1]], propensity=[1, 5])
    env = box([-2, 0], [2, 10])
    data = loaded(file, env, actions_normalized=True)
    assert (buffer_actions(data), data.task.action) == ([[-2, 7.5], [0.5, 10]], env.action)
    assert data.shard.arrays["propensity"][[2, 4]] == pytest.approx([0.1, 0.5])
    assert "warning" not in capsys.readouterr().err
    columns = row_columns(data.task)
    arrays = {name: np.zeros((17, *column.shape), column.dtype) for name, column in columns.items()}
    replay = ReplayBuffer(arrays, [16], 1, 2)
    data.copy_into(replay, 0)
    assert actions_in(replay.arrays) == [[-2, 7.5], [0.5, 10]]
    assert loaded(file, actions_normalized=True).task.action.low == (-1, -1)


def test_actions_that_fill_only_the_unit_range_of_wider_bounds_need_their_units_stated(log, capsys):
    file = log([-0.5, 1])
    with pytest.raises(InputError, match=r"actions_normalized=true.*actions_normalized=false"):
        loaded(file, box([-2], [2]))
    assert buffer_actions(loaded(file, box([-2], [2]), actions_normalized=False)) == [[-0.5], [1]]
    assert buffer_actions(loaded(file, box([-2], [2]), actions_normalized=True)) == [[-1], [2]]
    loaded(log([-0.5, 1]), box([-1], [1]))
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("actions", "env", "options", "message"),
    [
        (
            [-7811, 0.5],
            box([-2], [2]),
            {},
            r"span \[-7811, 0.5\], but the env has the bounds \[-2, 2\].*clip_actions",
        ),
        ([-1, 0.5], box([0], [10]), {}, "set dataset.actions_normalized=true"),
        ([-2, 0.5], box([-2], [2]), {"actions_normalized": True}, r"says that they are in \[-1, 1\]"),
        ([-1, 0.5], box([0], [np.inf]), {"actions_normalized": True}, "cannot be stretched"),
        ([[0.5, 1]], box([-2], [2]), {}, r"shape \(2,\), but the env has continuous actions of shape \(1,\)"),
        ([0.5, 1], env_with(spaces.Discrete(2)), {}, "continuous actions .* but the env has 2 actions"),
    ],
)
def test_actions_that_the_env_could_not_have_taken_are_refused(log, actions, env, options, message):
    with pytest.raises(InputError, match=message):
        loaded(log(actions), env, **options)


def test_actions_are_clipped_by_a_rounding_error_or_on_request(log):
    assert buffer_actions(loaded(log([-2.0001, 1.5]), box([-2], [2]))) == [[-2], [1.5]]
    data = loaded(
        log([-3, 0.5], propensity=[1, 1]), box([-2], [2]), actions_normalized=True, clip_actions=True
    )
    assert (buffer_actions(data), "propensity" in data.shard.arrays) == ([[-2], [1]], False)


def test_the_range_of_an_earlier_log_does_not_change_what_a_later_one_did(log, capsys):
    policy = loaded(log([2.5, 5])).task
    assert buffer_actions(loaded(log([2.5, 6]), policy)) == [[2.5], [6]]
    assert "acts only in [2.5, 5]" in capsys.readouterr().err


def test_whole_numbers_are_amounts_if_the_env_says_so(log, capsys):
    assert buffer_actions(loaded(log([-2.0, 2.0]), box([-2], [2]))) == [[-2], [2]]
    assert "warning" not in capsys.readouterr().err


def test_numbered_choices_are_not_taken_for_an_envs_amounts(log):
    with pytest.raises(InputError, match="0 to 2, which look like numbered choices"):
        loaded(log([0, 1, 2]), box([-2], [2]))
    assert buffer_actions(loaded(log([0, 1, 2]), box([-2], [2]), actions_normalized=False)) == [[0], [1], [2]]
    assert buffer_actions(loaded(log([0, 1, 2]), box([0], [2]))) == [[0], [1], [2]]


def test_rllibs_unclipped_outputs_are_not_taken_for_the_envs_units(tmp_path):
    batch = {"type": "SampleBatch", "obs": [0.0, 1.0], "new_obs": [1.0, 2.0], "rewards": [0, 0]}
    batch |= {"actions": [[-1.5], [0.5]], "terminateds": [False, True]}
    file = write_lines(tmp_path / "log.json", [batch])
    with pytest.raises(InputError, match="actions_normalized=true"):
        loaded(file, box([-10], [10]))
    data = loaded(file, box([-10], [10]), actions_normalized=True, clip_actions=True)
    assert buffer_actions(data) == [[-10], [5]]


@pytest.mark.parametrize("suffix", ["npz", "csv"])
def test_two_fractional_setpoints_may_be_choices(log, table, suffix):
    gears = [0.1, 2.5] * 10
    rows = " / ".join(f"{row},{gear},1,true" for row, gear in enumerate(gears))
    file = log(gears) if suffix == "npz" else table(f"load,action,reward,terminated / {rows}")
    with pytest.raises(InputError, match=r"20 actions are only 0.1, 2.5.*dataset.action_labels=\[0.1,2.5\]"):
        loaded(file)
    choices = loaded(file, action_labels=[0.1, 2.5])
    assert choices.task.action.labels == ("0.1", "2.5")
    assert [step.action for step in choices.dataset.transitions()] == ["0.1", "2.5"] * 10
    assert loaded(file, continuous_actions=True).task.action.high == (2.5,)
    with pytest.raises(InputError, match="not among"):
        loaded(file, action_labels=[0.1, 2])


def test_few_values_are_amounts_if_the_env_says_so_and_many_always_are(log):
    assert loaded(log([0.5, 2.5] * 10), box([0], [3])).task.action.high == (3,)
    assert loaded(log(np.arange(200) % 20 / 2)).task.action.high == (9.5,)


def test_a_buffer_in_the_envs_units_reaches_a_job_unchanged():
    file = SAMPLES.parent / "continuous/sb3_in_env_units.pkl"
    with pytest.raises(InputError, match=r"dataset\.actions_normalized=false"):
        loaded(file)
    assert np.ravel(buffer_actions(loaded(file, actions_normalized=False))) == pytest.approx(
        [0, 0.1, 0.2, 0.9]
    )
    stretched = buffer_actions(loaded(file, actions_normalized=True))
    assert np.ravel(stretched) == pytest.approx([0.5, 0.55, 0.6, 0.95])


def test_a_policy_keeps_the_range_of_its_log_in_an_env_that_allows_it(log):
    policy = PolicyFacts(loaded(log([2.5, 5])).task)
    in_wide_env = reconcile(EnvFacts(box([0], [10])), None, policy)
    assert in_wide_env.task.action == policy.weights_task.action
    assert len(in_wide_env.warnings) == 1
    with pytest.raises(InputError, match=r"in \[2.5, 5\], but the env has .* in \[3, 10\]"):
        reconcile(EnvFacts(box([3], [10])), None, policy)
