"""Agents with memory learn what no single observation shows, at any rank count, and resume."""

import json
import shutil

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest

import hvd_rl
from hvd_rl.agents.unused_settings import setting_warnings
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.envs.recurrent_tasks import Cue
from hvd_rl.runs.policy_file import policy_path, read_policy
from tests.experiments.made_up import command
from tests.programs.one_sequence_batch import CASES, updated
from tests.support.agents import BOX_AGENTS, BOX_OFFLINE
from tests.support.jobs import (
    ROOT,
    SUPPORT,
    Job,
    run,
    run_script,
    summary_of,
    the_error,
    train,
    train_each,
    wait_for,
)
from tests.support.logs import write_log
from tests.support.marks import slow
from tests.support.memory import QUICK_REPLAY, SHORT_CUE, memory_env
from tests.support.recurrent_envs import Echo

_REPLAY = [*SHORT_CUE, *QUICK_REPLAY, "agent.value_min=-1", "agent.value_max=1", "agent.atoms=21"]
_ROLLOUTS = [*SHORT_CUE, "train.env_steps=8192", "train.round_env_steps=256", "agent.normalize_rewards=false"]
_OFFLINE = [*SHORT_CUE, "agent.memory=gru", "train.updates=600", "agent.target_period_updates=20"]
_OFFLINE += ["agent.target_step=1", "optimizer.decay_updates=600"]
_SHARP = ["agent.memory=gru", "agent.kwargs.sharpness=100"]
EXAMPLES = ROOT / "scripts/examples"
ON_THE_CUE = {
    "r2d2": ("r2d2", _REPLAY),
    **{
        f"r2d2 {head}": ("r2d2", [*_REPLAY, f"agent.head={head}"])
        for head in ("categorical", "quantile", "ensemble")
    },
    "r2d2 implicit": ("r2d2", [*_REPLAY, "agent.head=implicit", "agent.atoms=8", "train.env_steps=3072"]),
    **{
        name: ("cartpole", [*_REPLAY, f"agent.name={name}", "agent.memory=gru"])
        for name in ("dqn", "rainbow", "munchausen")
    },
    "own agent": ("cartpole", [*_REPLAY, f"agent.name={EXAMPLES}/own_agent.py:Mellowmax", *_SHARP]),
    "own loss": ("r2d2", [*_REPLAY, f"agent.loss={SUPPORT}/memory_code.py:WithReward"]),
    "pqn": ("pqn-memory", [*_ROLLOUTS, "agent.trace_lambda=0"]),
    "ppo": ("ppo-memory", _ROLLOUTS),
    "impala": ("ppo-memory", [*_ROLLOUTS, "agent.name=impala", "agent.memory=lstm"]),
    "cql": ("offline-cql", [*_OFFLINE, "agent.cql_weight=0.01"]),
    "iql": ("offline", [*_OFFLINE, "agent.name=iql", "agent.expectile=0.99"]),
    **{name: ("offline", [*_OFFLINE, f"agent.name={name}"]) for name in ("bcq", "bc")},
    "brq": ("offline", [*_OFFLINE, "agent.behaviour_weight=0.003"]),
}
CUES = np.float32([[[-1, 0], [1, 0]], *[[[0, 0]] * 2] * 2, [[0, 1]] * 2])  # [step, episode]


@pytest.mark.parametrize("name", [name if name == "r2d2" else slow(name) for name in ON_THE_CUE])
def test_every_agent_recalls_a_cue_and_learns_its_values(name, tmp_path):
    preset, overrides = ON_THE_CUE[name]
    if preset.startswith("offline"):
        cue = Cue(3)
        write_log(tmp_path / "log", cue, 300, (lambda *_: cue._cue) if name == "bc" else None)
        overrides = [*overrides, f"dataset.path={tmp_path / 'log'}"]
    if name == "bc":  # which would otherwise just copy its last action
        overrides.append("agent.memory_inputs=[]")
    summary = train(tmp_path / "run", *overrides, preset=preset)
    assert summary["eval_return"] == 1
    if name == "cql":
        assert summary["validation"]["td_error"] < 0.05
    policy, values = hvd_rl.load_policy(tmp_path / "run", trust_code=True), []
    state = policy.initial_state(2)
    for observations in CUES:
        values.append(policy.q_values(observations, state) if policy.has_q_values else None)
        actions, state = policy.step(observations, state)
    assert actions.tolist() == [0, 1]
    if policy.has_q_values and name != "munchausen":
        assert values[0].max(1) == pytest.approx([0.8**3] * 2, abs=0.1)
        assert values[-1] == pytest.approx(np.array([[1, -1], [-1, 1]]), abs=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("name", BOX_AGENTS)
def test_so_do_those_for_box_actions(name, tmp_path):
    (preset, overrides), echo = BOX_AGENTS[name], Echo()
    overrides = [*overrides, *memory_env("Echo"), "agent.memory=gru", "agent.memory_units=16"]
    if name in BOX_OFFLINE:

        def choose(observation, episode, generator):
            copied = echo._cue / 2 * (observation == 0) + generator.normal(0, 0.1, 1)
            return np.float32(copied if name == "bc" else generator.uniform(-1, 1, 1))

        write_log(tmp_path / "log", echo, 500, choose)
        overrides.append(f"dataset.path={tmp_path / 'log'}")
    summary = train(tmp_path / "run", *overrides, "evaluation.episodes=20", preset=preset)
    assert summary["eval_return"] > 0.8  # without memory, 0.5


@pytest.mark.slow
@pytest.mark.parametrize("eager", [{"iqn": True}, dict.fromkeys(CASES, False)])
def test_sequences_split_unevenly_over_ranks_give_the_update_of_one_rank(eager):
    for name, (change, priorities) in run_script("one_sequence_batch.py", json.dumps(eager), ranks=2).items():
        alone, own_priorities = updated(name, Ranks(), eager[name])
        assert np.abs(alone).max() > 1e-3
        assert np.abs(np.subtract(change, alone)).max() < 1e-5 * max(1, np.abs(alone).max()), name
        assert priorities == pytest.approx(own_priorities, rel=1e-4)


@pytest.mark.slow
def test_a_whole_run_on_two_uneven_ranks_is_that_of_one(tmp_path):
    settings = [*memory_env("Noise"), "actors.envs=3", "agent.sequence_steps=4", "train.batch_size=12"]
    settings += ["train.round_env_steps=36", "train.env_steps=72", "optimizer.epsilon=0.01"]
    for ranks in (1, 2):
        runs = [(name, settings, tmp_path / f"{name}{ranks}") for name in ("ppo-memory", "pqn-memory")]
        assert [summary["updates"] for summary in train_each(runs, ranks)] == [24, 24]
    for name in ("ppo-memory", "pqn-memory"):
        one, two = (read_policy(policy_path(tmp_path / f"{name}{ranks}")).weights for ranks in (1, 2))
        for first, second in zip(one.values(), two.values(), strict=True):
            assert first == pytest.approx(second, abs=1e-5)


def episode_of(policy, act, seed):
    """The actions and the return. `act` takes an observation, the state and the last reward."""
    env, state, actions, rewards, ends = policy.make_env(), policy.initial_state(1), [], [0.0], ()
    observation = env.reset(seed=seed)[0]
    while not any(ends):
        action, state = act(observation[None], state, rewards[-1])
        observation, reward, *ends, _ = env.step(action[0])
        actions.append(int(action[0]))
        rewards.append(reward)
    return actions, sum(rewards)


@pytest.mark.slow
def test_a_killed_r2d2_run_resumes_on_other_ranks_with_its_replay_and_its_onnx_model_plays_alike(tmp_path):
    settings = [
        "train.env_steps=20_000",
        "replay.capacity=4000",
        "checkpoint.every_seconds=0",
        "actors.envs=7",
    ]
    folder = tmp_path / "run"
    with Job("train", "r2d2", *settings, "--run", folder, ranks=2) as job:
        wait_for(
            lambda: any(int(path.name[-3:]) > 14 for path in folder.glob("checkpoints/*[0-9][0-9][0-9]")), 300
        )
        job.rank(1).kill()
        assert job.finish().status != 0
    held = {}
    for ranks in (1, 2, 3):
        shutil.copytree(folder, copy := tmp_path / str(ranks))
        held[ranks] = run_script("resumed_replay.py", json.dumps(settings), copy, "r2d2", ranks=ranks)
    assert held[1] == held[2] == held[3]
    steps, updates = held[1]["progress"]
    *_, priorities, states = zip(*held[1]["transitions"], strict=True)
    assert (6000 < steps < 20_000, len(priorities) > 3500, len(set(priorities)) > 100) == (True, True, True)
    assert np.abs(states).max(1).min() > 0

    run("train", "r2d2", *settings, "--run", folder)
    summary = summary_of(folder)
    assert (summary["resumed_from_updates"], summary["replay_restored"]) == (updates, len(priorities))
    assert (summary["status"], summary["updates"]) == ("finished", (20_000 - 2000) // 40)
    run("export", folder, tmp_path / "model.onnx")
    policy, session = hvd_rl.load_policy(folder), onnxruntime.InferenceSession(tmp_path / "model.onnx")

    def served(observation, state, reward):
        return session.run(["action", "next_state"], {"observation": observation, "state": state})

    actions, _ = played = episode_of(policy, lambda seen, state, reward: policy.step(seen, state), 3)
    assert (episode_of(policy, served, 3), len(set(actions))) == (played, 2)


@pytest.mark.slow
def test_an_offline_run_with_priorities_resumes_to_the_same_bits(tmp_path):
    write_log(tmp_path / "log", Cue(3), 50)
    settings = [
        *_OFFLINE,
        f"dataset.path={tmp_path / 'log'}",
        "replay.prioritized=true",
        "replay.initial_beta=1",
    ]
    whole = train(tmp_path / "whole", *settings, "train.updates=300", preset="offline-cql")
    train(tmp_path / "parts", *settings, "train.updates=100", preset="offline-cql")
    parts = train(tmp_path / "parts", *settings, "train.updates=300", preset="offline-cql")
    assert (parts["resumed_from_updates"], parts["weights_sha256"]) == (100, whole["weights_sha256"])


@pytest.mark.slow
def test_record_and_evaluate_carry_the_state_and_a_verdict_is_refused(tmp_path):
    train(tmp_path / "run", *ON_THE_CUE["r2d2"][1], preset="r2d2")
    assert json.loads(command("evaluate", tmp_path / "run", "--json"))["returns"] == [1] * 20
    command("record", tmp_path / "run", tmp_path / "log", "--steps", 200, "--epsilon", 0)
    assert [episode.rewards.sum() for episode in hvd_rl.open_dataset(tmp_path / "log").episodes()] == [1] * 50
    with pytest.raises(hvd_rl.InputError, match="its policy has memory"):
        command("evaluate", tmp_path / "run", "--dataset", tmp_path / "log")


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("r2d2", ["train.batch_size=100"], "100 has to be a multiple of agent.sequence_steps, which is 32"),
        ("ppo-memory", ["agent.sequence_steps=64"], "each env's 32 steps of a round into whole sequences"),
        ("r2d2", ["agent.scale_rewards=true"], "each set the unit of errors"),
        ("ppo-memory", ["agent.value_rescaling=true"], "is a part of DQN and its variants, and not of ppo"),
        ("r2d2", ["agent.memory_inputs=[time]"], "agent.memory_inputs"),
    ],
)
def test_what_cannot_work_is_refused(preset, overrides, message):
    with pytest.raises(hvd_rl.InputError, match=message):
        hvd_rl.load_config(preset, overrides)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (f"agent.loss={SUPPORT}/memory_code.py:peeking", "observations can only be passed to the networks"),
        (f"agent.network={EXAMPLES}/own_auxiliary.py:torso", "Return the features alone"),
    ],
)
def test_own_code_that_needs_the_observation_itself_is_refused(setting, message, tmp_path):
    with pytest.raises(hvd_rl.InputError, match=message):
        train(tmp_path, *_REPLAY, setting, preset="r2d2")


@pytest.mark.slow
def test_fewer_sequences_than_ranks_are_refused_once(tmp_path):
    job = run("train", "r2d2", "train.batch_size=32", "--run", tmp_path, ranks=2, status=1)
    assert "too few to give each of 2 ranks a sequence of 32" in the_error(job)


@pytest.mark.parametrize(
    ("preset", "setting", "words"),
    [
        ("cartpole", "agent.memory_units=8", "agent.memory is none"),
        ("ppo-memory", "agent.burn_in_steps=8", "ppo does not use it"),
        ("atari", "agent.memory=lstm", "sequences of only 8"),
    ],
)
def test_settings_that_hardly_work_get_a_warning(preset, setting, words):
    (warning,) = setting_warnings(hvd_rl.load_config(preset, [setting]))
    assert words in warning


def test_the_cue_is_twenty_steps_old_and_cartpole_hides_its_velocities():
    env = gym.make("hvd_rl/Cue-v0")
    cue, steps = env.reset(seed=0)[0][0], [env.step(1) for _ in range(21)]
    assert [step[0].tolist() for step in steps[:20]] == [[0, 0]] * 19 + [[0, 1]]
    assert [step[1:3] for step in steps] == [(0, False)] * 20 + [(cue, True)]
    whole, partial = (
        gym.make(name).reset(seed=0)[0] for name in ("CartPole-v1", "hvd_rl/CartPoleNoVelocity-v0")
    )
    assert partial == pytest.approx(whole[[0, 2]] / [2.4, np.radians(12)])
