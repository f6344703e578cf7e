import numpy as np
import pytest

import hvd_rl
from hvd_rl.agents.unused_settings import setting_warnings
from hvd_rl.config.presets import preset_files
from tests.support.jobs import TINY, factory, train
from tests.support.presets import env_for


def warnings_of(preset, *overrides):
    return list(setting_warnings(hvd_rl.load_config(preset, overrides)))


@pytest.mark.parametrize(
    ("preset", "setting", "reason"),
    [
        ("cartpole", "train.epochs=3", "dqn does not use it"),
        ("cartpole", "agent.clip_range=0.1", "dqn does not use it"),
        ("cartpole", "agent.atoms=7", "with the scalar head"),
        ("cartpole", "evaluation.sample=true", "dqn does not use it"),
        ("cartpole", "replay.priority_exponent=0.7", "replay.prioritized is false"),
        ("cartpole", "dataset.fraction=0.5", "there is no dataset.path"),
        ("cartpole", "evaluation.every_updates=10", "this run is online"),
        ("cartpole-ppo", "exploration.ladder=true", "ppo does not use it"),
        ("cartpole-ppo", "replay.capacity=500", "ppo does not use it"),
        ("cartpole-pqn", "agent.target_period_updates=5", "pqn does not use it"),
        ("offline", "train.warmup_env_steps=5", "this run is offline"),
        ("offline", "evaluation.epsilon=0.1", "there is no env"),
        ("offline-cql", "optimizer.final_learning_rate=1e-5", "optimizer.schedule is constant"),
        ("offline-cql", "agent.cql_weight=0", "this cql is plain DQN"),
    ],
)
def test_a_setting_that_does_nothing_is_named_with_its_place_and_the_reason(preset, setting, reason):
    (warning,) = warnings_of(preset, setting)
    assert warning.startswith(f"command line: {setting.partition('=')[0]}")
    assert reason in warning


def test_presets_defaults_and_settings_that_work_get_no_warning():
    assert [warning for name in preset_files() for warning in warnings_of(name, *env_for(name))] == []
    assert warnings_of("cartpole", "agent.name=c51", "agent.atoms=7", "agent.clip_range=0.2") == []
    assert warnings_of("cartpole", "agent.name=ppo", "train.epochs=3", "agent.clip_range=0.1") == []
    assert warnings_of("offline", "exploration.final_epsilon=0.9") == []  # the saved policy explores at it
    assert warnings_of("cartpole", "agent.loss=mine:loss", "agent.clip_range=0.1") == []


def test_train_passes_on_what_the_config_the_process_and_the_envs_have_to_say(tmp_path, capsys):
    settings = "train.epochs=3", "cluster.threads=5", "env.info_metrics=[never]", *factory("TwoRooms")
    train(tmp_path, *TINY, *settings)
    warnings = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
    assert len(warnings) == 3
    for line, words in zip(
        warnings, ["train.epochs has no effect", "cluster.threads has no effect", "never"], strict=True
    ):
        assert words in line


def test_a_reading_option_of_another_format_is_named(tmp_path):
    np.savez(tmp_path / "log.npz", observations=np.eye(2), actions=[0, 1], rewards=[0, 1], terminals=[0, 1])
    with pytest.raises(hvd_rl.InputError, match=r"dataset\.splits has no effect.*Leave it out"):
        hvd_rl.open_dataset(tmp_path / "log.npz", splits="train")
    (warning,) = hvd_rl.open_dataset(tmp_path / "log.npz", decimal=",").warnings
    assert warning.startswith("dataset.decimal has no effect")
    assert hvd_rl.load_config("offline", ["dataset.decimal=,"]).dataset.decimal == ","
