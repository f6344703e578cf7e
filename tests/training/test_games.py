"""PettingZoo envs: several agents under one policy, and self-play."""

import json

import numpy as np
import pytest

import hvd_rl
from hvd_rl.ops.check_env import check_env
from hvd_rl.runs.policy_file import read_policy
from hvd_rl.serving.playing import record
from hvd_rl.serving.saved_run import open_run
from tests.support.agents import AGENTS
from tests.support.games import RELAY_Q, Nim, perfect_nim
from tests.support.jobs import SUPPORT, metrics_of, run, train, train_each
from tests.support.marks import slow

ROLES = np.arange(3)
NIM = ["actors.envs=8", "actors.processes=1", "agent.hidden_units=[32]", "train.batch_size=64"]
NIM += ["train.env_steps=3072", "train.warmup_env_steps=512", "train.round_env_steps=128"]
NIM += ["train.updates_per_env_step=0.25", "optimizer.learning_rate=5e-3", "exploration.decay_env_steps=1000"]
NIM += ["self_play.snapshots=2", "self_play.every_env_steps=768", "evaluation.episodes=40"]


def game(name, **kwargs):
    return [
        f"env.factory={SUPPORT / 'games.py'}:{name}",
        f"env.kwargs={json.dumps(kwargs)}",
        "actors.processes=1",
    ]


def relay(agent, name="Relay", **kwargs):
    preset, overrides = AGENTS[agent]
    return preset, [*overrides, *game(name, **kwargs), "agent.value_max=6", "agent.atoms=25"]


@pytest.mark.parametrize(
    ("agent", "name", "more"),
    [
        ("dqn", "Relay", []),
        slow("dqn", "ParallelRelay", ["agent.n_step=3"]),
        slow("dqn", "Relay", ["env.kwargs.limit=0", "env.max_episode_steps=2"]),
        slow("pqn", "Relay", []),
        slow("rainbow", "Relay", ["exploration.final_epsilon=1"]),
    ],
)
def test_exact_values_are_learned_with_turns_a_leaver_and_a_time_limit(agent, name, more, tmp_path):
    preset, overrides = relay(agent, name)
    summary = train(tmp_path, *overrides, *more, preset=preset)
    assert hvd_rl.load_policy(tmp_path).q_values(ROLES) == pytest.approx(RELAY_Q, abs=0.1)
    if agent != "pqn":
        assert summary["transitions"] == [summary["env_steps"]]
    if not more:
        # Of seven moves, the giver and the taker have three each. The mean is over all three agents.
        assert summary["eval_return"] == pytest.approx((3 + 3 * 2.5 + 1) / 3)


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ppo", "impala"])
def test_policy_gradients_learn_it_too(agent, tmp_path):
    preset, overrides = relay(agent)
    train(tmp_path, *overrides, "env.frame_stack=3", preset=preset)
    stacks = np.array([[0, 0, role] for role in ROLES])
    assert hvd_rl.load_policy(tmp_path).act(stacks).tolist() == [1, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "more"),
    [
        ("ppo-memory", ["train.env_steps=20_480", "agent.sequence_steps=8"]),
        ("r2d2", ["train.env_steps=8000", "train.warmup_env_steps=1000", "agent.sequence_steps=8"]),
        ("ppo", ["train.env_steps=10_240", "env.frame_stack=5"]),
    ],
)
def test_each_agent_has_its_own_memory(preset, more, tmp_path):
    summary = train(tmp_path, *game("Counting", limit=5), *more, "evaluation.episodes=30", preset=preset)
    assert summary["eval_return"] == 1


def test_check_env_names_the_agents():
    report = check_env(hvd_rl.load_config("dqn", game("Relay")), seconds=0.2)
    assert report["agents"] == ["giver", "taker", "leaver"]
    assert 0 < report["terminated"] < report["episodes"]
    assert report["reward"]["max"] == 2.5


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        (
            "dqn",
            game("Unequal"),
            r"action_space of giver is Discrete\(2\), and that of leaver is Discrete\(3\)",
        ),
        ("self-play", game("Relay"), "with two agents, and this has 3"),
        ("dqn", game("Relay", forgets_to_clear=True), r"_cumulative_rewards\[agent\] to 0"),
    ],
)
def test_a_game_that_would_be_learned_wrongly_is_refused(preset, overrides, message):
    with pytest.raises(hvd_rl.InputError, match=message):
        check_env(hvd_rl.load_config(preset, overrides), seconds=0.2)


@pytest.fixture(scope="module")
def nim(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nim")
    train(
        folder, *game("Nim"), *NIM, "train.env_steps=2048", "optimizer.decay_updates=640", preset="self-play"
    )
    return folder, train(folder, *game("Nim"), *NIM, "optimizer.decay_updates=640", preset="self-play")


def test_self_play_resumes_with_its_replay_and_snapshots_and_reports_by_seat(nim):
    folder, summary = nim
    assert summary["replay_restored"] == 2048
    assert list(read_policy(folder / "policy.npz").snapshots) == [1536, 2304]
    assert summary["matches"]["random"]["first"] == {"wins": 20, "draws": 0, "losses": 0}
    assert summary["matches"]["snapshots"]["second"] == {"wins": 0, "draws": 0, "losses": 20}
    assert metrics_of(folder)[-1]["eval/random/first/wins"] == 1


def test_a_baseline_is_the_opponent(nim):
    folder, summary = nim
    assert hvd_rl.evaluate(folder, trust_code=True)["matches"] == summary["matches"]
    for baseline in (perfect_nim, folder):
        result = hvd_rl.evaluate(folder, baseline=baseline, episodes=10, trust_code=True)
        assert result["matches"] == {
            "baseline": {
                "first": {"wins": 5, "draws": 0, "losses": 0},
                "second": {"wins": 0, "draws": 0, "losses": 5},
            }
        }


def test_a_recording_has_an_episode_for_each_agent(nim, tmp_path):
    record(open_run(nim[0], trust_code=True), tmp_path / "log", 30, 0, lambda _: None)
    episodes = list(hvd_rl.open_dataset(tmp_path / "log").episodes())
    assert {(episode.observations[1][0], episode.rewards.sum()) for episode in episodes} == {(5, 1), (3, -1)}
    assert isinstance(hvd_rl.load_policy(nim[0], trust_code=True).make_env().unwrapped.possible_agents, list)
    assert Nim.possible_agents == list(read_policy(nim[0] / "policy.npz").task.seats)


@pytest.mark.slow
def test_a_crashed_actor_loses_only_its_unfinished_steps(tmp_path):
    preset, overrides = relay("dqn", crash_file=str(tmp_path / "crashed"))
    summary = train(tmp_path / "run", *overrides, preset=preset)
    assert (summary["actor_restarts"], summary["transitions"]) == (1, [summary["env_steps"]])
    assert hvd_rl.load_policy(tmp_path / "run").q_values(ROLES) == pytest.approx(RELAY_Q, abs=0.1)


@pytest.mark.slow
def test_acting_ranks_and_the_number_of_actors_change_no_bit_of_self_play(tmp_path):
    settings = [*game("Nim"), *NIM, "cluster.threads=1"]
    alone = train(tmp_path / "alone", *settings, "actors.processes=3", preset="self-play")
    (apart,) = train_each([("self-play", [*settings, "cluster.learners=1"], tmp_path / "apart")], ranks=3)
    assert (apart["weights_sha256"], apart["matches"]) == (alone["weights_sha256"], alone["matches"])


@pytest.mark.slow
def test_two_ranks_learn_the_values_and_three_resume_with_the_replay(tmp_path):
    preset, overrides = relay("dqn")
    run("train", preset, *overrides, "--run", tmp_path, ranks=2)
    assert hvd_rl.load_policy(tmp_path).q_values(ROLES) == pytest.approx(RELAY_Q, abs=0.1)
    job = run("train", preset, *overrides, "train.env_steps=1050", "--run", tmp_path, ranks=3)
    assert "900 transitions of replay" in job.err
    assert "frames" in run("evaluate", tmp_path, "--trust-code", "--video", tmp_path / "game.gif").out
