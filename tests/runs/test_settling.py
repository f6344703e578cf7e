"""The command that began a run means the same after a preset is retuned or a default changes."""

import json

import pytest

import hvd_rl
from hvd_rl.agents.registry import agent_class
from hvd_rl.config.comparing import differences, experiment_settings
from hvd_rl.config.keys import nest
from hvd_rl.config.yaml_text import format_yaml
from hvd_rl.experiments.sweep.grid import expand
from hvd_rl.runs.config_file import RUN_MARK, read_config, write_config, write_sweep_config
from hvd_rl.runs.resume.stored import config_of_begun_run
from hvd_rl.training.resuming import settled_config
from tests.support.jobs import ROOT
from tests.support.presets import retune

RELEASE = json.loads((ROOT / "tests/data/presets_311be2c.json").read_text())
RETUNED = {"agent.gamma": 0.5, "agent.hidden_units": [7], "train.env_steps": 5, "env.kwargs.new": 1}


def begin(run, config):
    run.mkdir(exist_ok=True)
    write_config(run, config)
    (run / "policy.npz").touch()
    return config


def begin_in_the_release(run, preset, **values):
    agent = RELEASE["presets"][preset].get("agent.name", "dqn")
    flat = RELEASE["defaults"] | RELEASE["agents"][agent] | RELEASE["presets"][preset] | values
    (run / "config.yaml").write_text(f"{RUN_MARK}1\n{format_yaml(nest(flat))}")
    (run / "policy.npz").touch()


def again(run, *command):
    return settled_config(hvd_rl.load_config(*command), config_of_begun_run(run))


def difference_between(stored, now):
    return differences(experiment_settings(stored), experiment_settings(now), ("there", "now"))


@pytest.mark.parametrize(
    "preset",
    [
        pytest.param(name, marks=[] if name in ("offline", "pong-cpu", "atari-rainbow") else pytest.mark.slow)
        for name in RELEASE["presets"]
    ],
)
def test_every_preset_of_the_release_resumes_its_runs(preset, tmp_path, monkeypatch):
    begin_in_the_release(tmp_path, preset, seed=3)
    retune(monkeypatch, tmp_path, preset, {"agent.gamma": 0.123, "optimizer.learning_rate": 0.123})
    for _ in range(2):  # each job writes the file anew
        assert begin(tmp_path, resumed := again(tmp_path, preset, ["seed=3"])) == resumed
        assert 0.123 not in (resumed.agent.gamma, resumed.optimizer.learning_rate)
    begin_in_the_release(tmp_path, preset, seed=3)
    assert read_config(tmp_path) == resumed


def test_a_run_that_stored_a_dotted_name_keeps_that_env_under_the_command_that_began_it(tmp_path):
    begin_in_the_release(tmp_path, "cartpole", **{"env.kwargs": {"config.x": 5}})
    for _ in range(2):  # each job writes the file anew
        assert begin(tmp_path, again(tmp_path, "cartpole", ["env.kwargs.config.x=5"])).env.kwargs == {
            "config.x": 5
        }
    assert again(tmp_path, "cartpole", ["env.kwargs.config.x=6"]).env.kwargs["config"] == {"x": 6}


def test_a_run_keeps_its_values_through_one_retuning_after_another(tmp_path, monkeypatch):
    (mine := tmp_path / "my.yaml").write_text("extends: cartpole\nagent: {n_step: 2}")
    began = begin(tmp_path, hvd_rl.load_config(mine, ["seed=4"]))
    for values in (RETUNED, {"agent.name": "c51", "agent.n_step": 9}):
        retune(monkeypatch, tmp_path, "cartpole", values)
        assert hvd_rl.load_config(mine, ["seed=4"]) != began
        assert begin(tmp_path, again(tmp_path, mine, ["seed=4"])) == began


def test_a_run_without_a_preset_keeps_a_default(tmp_path, monkeypatch):
    settings = {"env.id": "CartPole-v1", "train.env_steps": 9}
    began = begin(tmp_path, hvd_rl.load_config(settings))
    monkeypatch.setattr(agent_class("dqn"), "defaults", {**agent_class("dqn").defaults, "agent.n_step": 7})
    assert hvd_rl.load_config(settings).agent.n_step == 7
    assert again(tmp_path, settings) == began


@pytest.mark.parametrize(
    ("command", "difference"),
    [
        (("cartpole", ["agent.n_step=2", "agent.gamma=0.5"]), "agent.gamma: 0.99 there, 0.5 now"),
        (("cartpole", []), "agent.n_step: 2 there"),
        (("acrobot", ["agent.n_step=2"]), "Acrobot"),
    ],
)
def test_another_command_is_still_another_experiment(command, difference, tmp_path, monkeypatch):
    began = begin(tmp_path, hvd_rl.load_config("cartpole", ["agent.n_step=2"]))
    retune(monkeypatch, tmp_path, "cartpole", RETUNED)
    assert difference in difference_between(began, again(tmp_path, *command))


@pytest.mark.parametrize(
    ("command", "difference"),
    [
        (("cartpole", ["agent.gamma=0.5"]), "agent.gamma: 0.99 there, 0.5 now"),
        (("cartpole", ["seed=1"]), "seed: 0 there"),
        (("cartpole-ppo",), 'agent.name: "dqn" there, "ppo" now'),
        (("acrobot",), "Acrobot"),
    ],
)
def test_so_it_is_for_a_run_that_recorded_no_origin(command, difference, tmp_path):
    begin_in_the_release(tmp_path, "cartpole")
    assert difference in difference_between(read_config(tmp_path), again(tmp_path, *command))


def test_a_run_without_an_origin_does_not_keep_its_last_jobs_time_limit(tmp_path):
    begin_in_the_release(tmp_path, "cartpole", **{"train.max_seconds": 8, "checkpoint.every_seconds": 1})
    config = again(tmp_path, "cartpole")
    assert (config.train.max_seconds, config.checkpoint.every_seconds) == (None, 300)


def test_a_folder_that_has_learned_nothing_takes_todays_values(tmp_path, monkeypatch):
    write_config(tmp_path, hvd_rl.load_config("cartpole"))
    retune(monkeypatch, tmp_path, "cartpole", RETUNED)
    assert again(tmp_path, "cartpole").agent.gamma == 0.5


def test_a_sweeps_run_keeps_its_values(tmp_path, monkeypatch):
    command = "cartpole", ["agent.n_step=2,3"], 2
    write_sweep_config(tmp_path / "launch.yaml", expand(*command).runs[-1].config)
    began = begin(tmp_path, hvd_rl.load_config(tmp_path / "launch.yaml"))
    retune(monkeypatch, tmp_path, "cartpole", RETUNED)
    assert settled_config(expand(*command).runs[-1].config, config_of_begun_run(tmp_path)) == began


def test_a_folder_never_chooses_the_code_that_runs(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        retune(earlier, tmp_path, "cartpole", {"agent.loss": "theirs.py:f", "actors.python": "theirs"})
        begin(tmp_path, hvd_rl.load_config("cartpole"))
    config = again(tmp_path, "cartpole")
    assert (config.agent.loss, config.actors.python) == (None, None)


def test_the_release_shared_a_network_of_ones_own_and_a_warm_start_inherits_that(tmp_path):
    user_network = {"agent.network": "nets:torso"}
    begin_in_the_release(tmp_path, "cartpole-ppo", **user_network)
    assert hvd_rl.load_config("cartpole-ppo", user_network).agent.shared_torso is None
    assert read_config(tmp_path).agent.shared_torso
    assert hvd_rl.load_config(tmp_path / "config.yaml").agent.shared_torso
    assert again(tmp_path, "cartpole-ppo", user_network).agent.shared_torso
    warm = "cartpole-ppo", user_network | {"agent.initial_weights": tmp_path}
    assert begin(tmp_path / "warm", again(tmp_path / "warm", *warm)).agent.shared_torso
    (tmp_path / "config.yaml").unlink()
    assert again(tmp_path / "warm", *warm).agent.shared_torso


def test_a_warm_start_keeps_the_networks_shape_and_nothing_else(tmp_path, monkeypatch):
    began = begin(tmp_path, hvd_rl.load_config("cartpole"))
    retune(monkeypatch, tmp_path, "cartpole", RETUNED)
    agent = again(tmp_path / "warm", "cartpole", {"agent.initial_weights": tmp_path}).agent
    assert (agent.hidden_units, agent.gamma) == (began.agent.hidden_units, 0.5)
