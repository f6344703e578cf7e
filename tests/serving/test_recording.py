"""What `record` logs about the actions that it took."""

from collections import Counter

import pytest

import hvd_rl
from hvd_rl.serving.playing import record, score
from hvd_rl.serving.saved_run import open_run
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec
from tests.experiments.made_up import policy_run
from tests.support.jobs import TINY, factory, train


def recorded(run, steps, epsilon):
    record(open_run(run, trust_code=True), run.parent / "log", steps, epsilon, lambda _: None)
    return hvd_rl.open_dataset(run.parent / "log")


def choices(dataset):
    """Returns (state, action, propensity) for each step in `Masked`, whose two states allow 3 and 2 actions."""
    return [
        (int(state), action, round(propensity, 5))
        for episode in dataset.episodes()
        for state, action, propensity in zip(
            episode.observations[0][:-1, 0],
            episode.actions.tolist(),
            episode.propensities.tolist(),
            strict=True,
        )
    ]


def test_the_greedy_action_also_gets_its_share_of_epsilon_and_illegal_ones_get_none(tmp_path):
    train(tmp_path / "run", *TINY, *factory("Masked"))
    policy = hvd_rl.load_policy(tmp_path / "run")
    first, second = policy.act([[0.0], [1.0]], mask=[[1, 1, 1], [1, 1, 0]])
    assert set(choices(recorded(tmp_path / "run", 300, 0.6))) == {
        *((0, action, 0.6 if action == first else 0.2) for action in range(3)),
        *((1, action, 0.7 if action == second else 0.3) for action in range(2)),
    }


@pytest.mark.slow
def test_a_sampling_policy_takes_each_action_as_often_as_it_logs(tmp_path):
    train(
        tmp_path / "run",
        "train.env_steps=4096",
        "evaluation.episodes=2",
        *factory("Masked"),
        preset="cartpole-ppo",
    )
    counts = Counter(choices(recorded(tmp_path / "run", 6000, 0.3)))
    assert len(counts) == 5
    assert max(logged for state, _, logged in counts if state == 0) > 0.4  # not uniform
    for state in (0, 1):
        in_state = {key: count for key, count in counts.items() if key[0] == state}
        logged = [propensity for *_, propensity in in_state]
        assert sum(logged) == pytest.approx(1, abs=1e-4)
        assert [count / sum(in_state.values()) for count in in_state.values()] == pytest.approx(
            logged, abs=0.04
        )


@pytest.mark.slow
def test_continuous_actions_are_read_back_as_the_env_got_them(tmp_path):
    train(
        tmp_path / "run",
        "train.env_steps=64",
        "train.round_env_steps=64",
        "train.batch_size=32",
        "evaluation.episodes=1",
        preset="pendulum-ppo",
    )
    dataset = recorded(tmp_path / "run", 300, 0.2)
    assert (dataset.action_spec.low, dataset.action_spec.high) == ((-2,), (2,))
    for step in dataset.transitions():
        speed = step.observation[2] + 0.05 * (15 * step.observation[1] + 3 * step.action[0])
        assert step.next_observation[2] == pytest.approx(min(max(speed, -8), 8), abs=1e-4)


def test_a_policy_is_not_scored_in_another_env_that_training_would_refuse(tmp_path, capsys):
    task = TaskSpec(ObservationSpec((Field((), (4,), "float32"),)), ActionSpec(2))
    settings = "evaluation.episodes=1", "actors.processes=1"
    wrapper = "env.wrappers=[gymnasium.wrappers:NormalizeObservation]"
    with pytest.raises(hvd_rl.InputError, match="NormalizeObservation scales observations"):
        score(open_run(policy_run(tmp_path / "plain", task, *settings), [wrapper]))
    stored = policy_run(tmp_path / "wrapped", task, *settings, wrapper)
    assert score(open_run(stored, trust_code=True))["episodes"] == 1
    assert "A new run in this env would be refused" in capsys.readouterr().err
