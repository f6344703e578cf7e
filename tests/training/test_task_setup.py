"""What a policy sees and does when a log, an env and earlier weights meet."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

import hvd_rl
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.cluster.stopping import StopRequests
from hvd_rl.console import Console
from hvd_rl.datasets.formats.rlds.writer import write_rlds
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec
from hvd_rl.training.envs import EnvFindings
from hvd_rl.training.task_setup import settle_task
from tests.experiments.made_up import task_of
from tests.support.jobs import train

LAMPS = np.eye(4, dtype=np.uint8)
MASKS = np.int8([[1, 1, 0], [1, 1, 1], [0, 1, 0]])


def write_log(folder, observations, actions, rewards=1.0):
    """Writes one-step episodes, and returns the file."""
    seen = observations if isinstance(observations, dict) else {"": observations}
    arrays = {f"observations/{key}".rstrip("/"): values for key, values in seen.items()}
    ones = np.ones(len(actions))
    np.savez(
        folder / "log.npz",
        **arrays,
        actions=actions,
        rewards=ones * rewards,
        terminals=ones,
        timeouts=0 * ones,
    )
    return folder / "log.npz"


def settle(log, *overrides, env=None, start=None, resumed=None):
    """Returns the job's task, and the rows at which the log's steps begin."""
    if log:
        overrides = (f"dataset.path={log}", *overrides)
    config = hvd_rl.load_config("offline", list(overrides))
    coordinator = Coordinator(Ranks(), StopRequests(Path("no run"), None))
    env_and_findings = (env, EnvFindings(1, [])) if env else None
    weights = SimpleNamespace(task=start, frame_stack=1) if start else None
    task, _, data = settle_task(config, env_and_findings, coordinator, Console(), weights, resumed)
    if data is None:
        return task, None
    return task, {name: column[1::2] for name, column in data.buffer(1).arrays.items()}


def settled_task(log, *overrides, **tasks):
    task, _ = settle(log, *overrides, **tasks)
    return task


@pytest.mark.parametrize(("resumed_stack", "frames"), [(None, 4), (1, 1)])
def test_a_resumed_run_keeps_its_frames_where_a_new_one_gets_the_envs_usual(resumed_stack, frames):
    task = TaskSpec(ObservationSpec((Field((), (84, 84), "uint8"),)), ActionSpec(2))
    config = hvd_rl.load_config("dqn", ["env.id=CartPole-v1"])
    resumed = task if resumed_stack else None
    env = task, EnvFindings(4, [])
    settled = settle_task(config, env, Coordinator(Ranks()), Console(), None, resumed, resumed_stack)
    assert settled.frame_stack == frames


def test_a_logs_mask_key_is_obeyed_and_says_how_many_actions_there_are(tmp_path):
    task, rows = settle(write_log(tmp_path, {"action_mask": MASKS}, [0, 1, 1]))
    assert (task.masked, task.action.count, rows["mask"].tolist()) == (True, 3, MASKS.tolist())


def test_the_saved_policy_never_takes_the_best_paid_action_where_it_is_illegal(tmp_path):
    log = write_log(tmp_path, {"action_mask": MASKS[[0, 0, 1, 1, 1]]}, [0, 1, 0, 1, 2], [0, 1, 0, 1, 100])
    settings = "agent.name=dqn", "agent.hidden_units=[8]", "train.updates=30", "optimizer.learning_rate=0.03"
    train(tmp_path / "run", f"dataset.path={log}", *settings, preset="offline")
    assert hvd_rl.load_policy(tmp_path / "run").act(
        {"action_mask": np.int8([[1, 0, 0], [0, 1, 0]])}
    ).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("masks", "actions", "words"),
    [
        (MASKS, [0, 1, 2], "1 steps took an action that their mask rules out"),
        (MASKS, [0, 1, 3], "1 steps took an action that their mask rules out"),
        (MASKS * 2, [0, 1, 1], "each 0 or 1"),
    ],
)
def test_a_mask_that_cannot_be_obeyed_is_refused_until_it_is_called_a_feature(
    tmp_path, masks, actions, words
):
    log = write_log(tmp_path, {"action_mask": masks}, actions)
    with pytest.raises(hvd_rl.InputError, match=f"{words}.*env.action_mask=false"):
        settle(log)
    task, rows = settle(log, "env.action_mask=false")
    assert not task.masked and "mask" not in rows


def test_the_policy_takes_masks_that_only_the_env_or_its_first_weights_have(tmp_path):
    log = write_log(tmp_path, LAMPS, [0, 1, 2, 3])
    masked = task_of(Box(0, 1, (4,), np.uint8), Discrete(4), masked=True)
    assert settled_task(log, env=masked).masked and settled_task(log, start=masked).masked


def test_keys_that_the_env_lacks_are_left_out_but_their_masks_hold(tmp_path, capsys):
    log = write_log(tmp_path, {"action_mask": MASKS, "x": MASKS[:, :1]}, [0, 1, 1])
    task, rows = settle(log, env=task_of(Dict(x=MultiBinary(1)), Discrete(3)))
    assert ([field.name for field in task.observation.fields], rows["mask"].tolist()) == (
        ["observation/x"],
        MASKS.tolist(),
    )
    assert "observation/action_mask is left out" in capsys.readouterr().err


@pytest.mark.parametrize("beside", [False, True])
def test_a_resumed_run_keeps_its_own_masks_scale_and_actions(tmp_path, beside):
    log = write_log(tmp_path, {"action_mask": MASKS, "x": LAMPS[:3]}, [0, 1, 1])
    if beside:
        np.savez(log, **dict(np.load(log)), action_mask=MASKS)
    fields = Field(("action_mask",), (3,), "int8"), Field(("x",), (4,), "uint8", high=255)
    before = TaskSpec(ObservationSpec(fields), ActionSpec(2))
    task, rows = settle(log, resumed=before)
    assert task == before != settled_task(log) and "mask" not in rows


@pytest.mark.parametrize(("largest", "high"), [(0, 255), (1, 1), (10, 10), (200, 255)])
def test_bytes_of_a_log_alone_are_scaled_by_their_largest_if_that_is_small(tmp_path, largest, high):
    assert settled_task(write_log(tmp_path, LAMPS * largest, [0, 1, 2, 3])).observation.fields[0].high == high


@pytest.mark.parametrize(
    ("trained", "env"),
    [
        (Box(0, 255, (), np.uint8), Box(0, 3, (), np.uint8)),
        (Box(0, 9, (), np.int64), Discrete(4)),
        (Discrete(6, start=-1), Discrete(4)),
    ],
)
@pytest.mark.parametrize("with_log", [False, True])
def test_first_weights_see_an_env_and_a_log_as_they_were_trained_to(tmp_path, trained, env, with_log):
    log = write_log(tmp_path, np.arange(4, dtype=trained.dtype), [0, 1, 0, 1]) if with_log else None
    start = task_of(trained, Discrete(2))
    assert settled_task(log, env=task_of(env, Discrete(2)), start=start) == start


@pytest.mark.parametrize("env", [Discrete(4, start=1), Box(0, 3, (), np.int64)])
def test_first_weights_refuse_values_that_they_have_no_code_for(env):
    with pytest.raises(hvd_rl.InputError, match="takes observation as one of 4 values from 0, but the env"):
        settle(None, env=task_of(env, Discrete(2)), start=task_of(Discrete(4), Discrete(2)))


@pytest.mark.parametrize(
    ("space", "message"), [(Discrete(4), "outside its space"), (Box(0, 9, (), np.int8), "int8 cannot hold")]
)
def test_logged_values_that_the_env_cannot_have_are_refused(tmp_path, space, message):
    with pytest.raises(hvd_rl.InputError, match=f"observation holds 300.*{message}"):
        settle(write_log(tmp_path, np.array([1, 300]), [0, 1]), env=task_of(space, Discrete(2)))


def test_a_converted_table_with_other_labels_than_the_policys_is_refused(tmp_path):
    dataset = hvd_rl.open_dataset(write_log(tmp_path, LAMPS, [0, 1, 0, 1]))
    task = TaskSpec(dataset.observation_spec, ActionSpec(2, labels=("buy", "sell")))
    write_rlds(tmp_path / "converted", dataset.episodes(), task)
    with pytest.raises(hvd_rl.InputError, match="other actions than the policy"):
        settle(tmp_path / "converted", start=replace(task, action=ActionSpec(2, labels=("sell", "buy"))))


@pytest.mark.parametrize("logged_first", [True, False])
def test_a_logs_images_are_put_in_the_envs_channel_order(tmp_path, logged_first):
    last = np.random.default_rng(0).integers(256, size=(2, 10, 12, 3), dtype=np.uint8)
    first = last.transpose(0, 3, 1, 2)
    logged = first if logged_first else last
    wanted = last if logged_first else first
    env = task_of(Box(0, 255, wanted.shape[1:], np.uint8), Discrete(2))
    _, rows = settle(write_log(tmp_path, logged, [0, 1]), env=env)
    np.testing.assert_equal(rows["observation"], wanted)


@pytest.mark.parametrize(
    ("actions", "stray"),
    [([0, 1] * 50 + [60_000], 60_000), ([0, 1] * 50 + [-60_000], -60_000), ([*range(1000), 50_000], 50_000)],
)
def test_one_stray_action_is_refused_by_name_unless_the_count_is_given(tmp_path, actions, stray):
    log = write_log(tmp_path, np.zeros(len(actions)), actions)
    with pytest.raises(hvd_rl.InputError, match=f"the action {stray}, in 1 of .*dataset.action_labels"):
        settle(log)
    assert (
        settled_task(log, "dataset.action_count=60002", f"dataset.action_start={min(actions)}").action.count
        == 60_002
    )


@pytest.mark.parametrize("actions", [(0, 5, 17), tuple(range(0, 30_000, 30))])
def test_only_the_numbers_that_a_log_took_are_actions(tmp_path, actions):
    assert settled_task(write_log(tmp_path, np.zeros(len(actions)), actions)).action.numbers == actions
