"""`check-env` measures an env in a real actor, and fails where training would."""

import json

import pytest

from hvd_rl import InputError, JobError, load_config
from hvd_rl.ops.check_env import check_env
from tests.support.agents import knobs
from tests.support.jobs import ROOT, factory, run, the_error


def simulator(name, **kwargs):
    return [f"env.factory={ROOT / 'tests/examples/simulators.py'}:{name}", f"env.kwargs={json.dumps(kwargs)}"]


def check(*overrides, preset="cartpole", seconds=0.2):
    return check_env(load_config(preset, overrides), seconds)


def test_the_command_describes_a_sound_env_without_tensorflow():
    job = run("check-env", "cartpole", "--seconds", "0.2", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "actions       Discrete(2)" in job.out and "seed          obeyed" in job.out
    assert "actors.envs=16" in job.out and "warning" not in job.out
    assert "gymnasium" in job.err and "tensorflow\n" not in job.err


def test_json_stays_whole_though_the_env_prints():
    job = run("check-env", "cartpole", *factory("GlobalDice"), "--json", "--seconds", "0.05")
    report = json.loads(job.out)
    assert report["seeding"] == "global" and report["episodes"] == 0
    assert "env.max_episode_steps" in report["warnings"][-1]


@pytest.mark.parametrize(
    ("source", "verdict"),
    [
        ("own", "obeyed"),
        ("python", "global"),
        ("numpy", "global"),
        ("system", "unrepeatable"),
        ("none", "constant"),
    ],
)
def test_the_source_of_an_envs_randomness_is_found(source, verdict):
    report = check(*simulator("Dice", source=source))
    assert report["seeding"] == verdict and report["cpu_share"] > 0.5
    assert len(report["warnings"]) == (0 if source == "own" else 1)
    assert all("ignores" in warning for warning in report["warnings"])


def test_an_observation_outside_its_space_is_named_and_counted():
    report = check(*simulator("Overflowing"))
    (example,) = report["outside_space"]
    assert (example["field"], example["element"], example["value"]) == ("observation/tank", 1, 7)
    assert report["episodes"] <= example["count"] <= report["observations"] / 11
    assert "element 1 was 7, not in [0, 5]" in report["warnings"][0]


def test_steps_and_resets_are_timed_apart_and_a_waiting_env_gets_many_actors():
    report = check(*simulator("Dice", sleep=0.01, reset_sleep=0.06), "actors.envs=2", seconds=0.3)
    assert 0.01 <= report["step_seconds"]["mean"] < 0.06 <= report["reset_seconds"]["mean"]
    assert report["suggested"]["actors.envs"] == report["suggested"]["actors.processes"] >= 8


def test_a_misspelt_info_metric_is_pointed_out():
    report = check(*simulator("Dice"), "env.info_metrics=[profti, minor]")
    assert report["info_keys"] == ["minor", "profit"]
    assert (report["episode_length"], report["terminated"]) == (10, 0)
    (warning,) = report["warnings"]
    assert "profti" in warning and "Did you mean profit?" in warning


@pytest.mark.parametrize("name", ["Masked", "Dials", "Nested"])
def test_only_legal_actions_are_tried(name):
    report = check(*factory(name), preset="cartpole-ppo")  # these envs raise on any other
    assert report["masked"] == (name == "Masked")
    assert report["reward"]["min"] < report["reward"]["max"]


@pytest.mark.parametrize(
    ("preset", "env", "words"),
    [
        ("dqn", "Pendulum-v1", r"in \[-2, 2\], which dqn does not take. Use the preset sac or ppo"),
        ("sac", "CartPole-v1", "has 2 actions, which sac does not take. Use the preset dqn or ppo"),
    ],
)
def test_actions_that_the_agent_does_not_take_are_refused(preset, env, words):
    with pytest.raises(InputError, match=words):
        check(f"env.id={env}", preset=preset)


def test_actions_without_bounds_are_refused_and_then_played_within_those_that_are_set():
    env = [*knobs("NearlyOpenKnobs"), "env.kwargs.dtype=float32", "evaluation.episodes=0", "actors.envs=1"]
    with pytest.raises(InputError, match=r"Set env\.action_bounds"):
        check(*env, preset="ppo")
    report = check(*env, "env.action_bounds=[[10,-0.03],[14,-0.01]]", preset="ppo", seconds=0.05)
    assert -7 < report["reward"]["min"] < report["reward"]["max"] <= 1


def test_scaling_rewards_by_running_statistics_is_refused_only_where_they_are_replayed():
    env = ["env.id=CartPole-v1", "evaluation.episodes=0", "actors.envs=1"]
    wrapper = "env.wrappers=[gymnasium.wrappers:NormalizeReward]"
    assert check(*env, wrapper, preset="ppo", seconds=0.01)["steps"]
    with pytest.raises(InputError, match=r"NormalizeReward scales rewards.* agent.normalize_rewards=true"):
        check(*env, wrapper, preset="dqn")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise", r"(?s)raised:\nTraceback[^\n]*\n  File [^\n]*envs.py.*the simulator broke"),
        ("segfault", r"(?s)killed by SIGSEGV.*envs.py"),
        ("hang", r"(?s)hung.*envs.py"),
        ("nan", r"step 2 of its episode: observation\[0\] is nan"),
    ],
)
def test_what_would_end_a_run_is_an_error(fault, words):
    with pytest.raises(JobError, match=words):
        check(*factory("Faulty", fault=fault, at=2), "actors.timeout_seconds=1.5")


def test_the_old_step_interface_is_named():
    with pytest.raises(JobError, match=r"step has to return \(observation, reward, terminated"):
        check(*simulator("OldGym"))


def test_envs_that_cannot_run_side_by_side_are_sent_to_env_index(tmp_path):
    assert not check(*simulator("Locking", folder=str(tmp_path), shared=False))["warnings"]
    with pytest.raises(InputError, match=r"(?s)BlockingIOError.*A second env.*env_index"):
        check(*simulator("Locking", folder=str(tmp_path), shared=True))


def test_an_evaluation_env_with_other_spaces_is_refused():
    with pytest.raises(InputError, match=r"evaluation\.env_kwargs has other spaces"):
        check(*simulator("Sized", actions=2), "evaluation.env_kwargs.actions=3")


@pytest.mark.parametrize(
    ("arguments", "words"), [(["offline"], "names no env"), (["cartpole", "--seconds", "nan"], "--seconds")]
)
def test_wrong_input_gets_one_message(arguments, words):
    assert words in the_error(run("check-env", *arguments, status=2))
