"""Run folders without the training, and commands without a new interpreter."""

import json

import numpy as np
from typer.testing import CliRunner

import hvd_rl
from hvd_rl.cli.main import app
from hvd_rl.config.reading import ColumnSettings
from hvd_rl.envs.space_reading import action_spec, observation_spec
from hvd_rl.runs.config_file import write_config
from hvd_rl.runs.policy_file import PolicyFile, policy_path, write_policy
from hvd_rl.serving.feature_checks import FeatureChecks
from hvd_rl.serving.table_inputs import TableReader
from hvd_rl.specs.spaces import TaskSpec
from tests.support.networks import network_of


def command(*words):
    """Runs an `hvd-rl` command in this process, requires it to succeed, and returns its output."""
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def task_of(observations, actions, *, masked=False):
    return TaskSpec(observation_spec(observations), action_spec(actions), masked)


def reader_of(task):
    """Returns what reads tables for a policy of this task, which knows nothing of its log's values."""
    return TableReader(task, ColumnSettings(), FeatureChecks(task.observation.features, {}))


def policy_run(run, task, *overrides, preset="cartpole", frames=1, best=False, ranges=()):
    """Writes a run folder that holds an untrained policy, and returns it."""
    config = hvd_rl.load_config(preset, overrides)
    generator = np.random.default_rng(int(best))
    network = network_of(config.agent, task, frames)
    weights = [
        initial
        if "spectral_conv" in name
        else _random_weight(initial, generator)  # its vectors fit its kernel
        for name, initial in network.state_dict().items()
    ]
    run.mkdir(parents=True, exist_ok=True)
    write_config(run, config)
    named = dict(zip(network.named_weights, map(np.float32, weights), strict=True))
    write_policy(policy_path(run, best=best), PolicyFile(task, frames, named, 7, feature_ranges=dict(ranges)))
    return run


def _random_weight(initial, generator):
    """Returns values large enough for the action to depend on the observation."""
    if initial.ndim == 0:
        return np.array(2.0)  # the limit of a standardised feature
    deviation = 1.5 / np.sqrt(np.prod(initial.shape[:-1])) if initial.ndim > 1 else 0.1
    centre = np.where(initial == 1, 1.0, 0.0)  # a scale stays near 1
    return generator.normal(0, deviation, initial.shape) + centre


def logged_run(run, score, *overrides, preset="cartpole", status="finished", lines=10, **summary_fields):
    """Writes a run folder with metrics and, unless `status` is None, a summary. Returns the folder.

    Its training return rises in a straight line to `score`, at 100 steps and 2 seconds a line.
    """
    run.mkdir(parents=True)
    write_config(run, hvd_rl.load_config(preset, overrides))
    with (run / "metrics.jsonl").open("w") as file:
        for number in range(1, lines + 1):
            line = {
                "env_steps": 100 * number,
                "updates": 10 * number,
                "seconds": 2 * number,
                "train/loss": 1 / number,
                "time/learning_seconds": number,
                "time/allreduce_seconds": number / 4,
                "time/waiting_seconds": number / 2,
            }
            if score is not None:
                line["train/return"] = score * number / 10
            print(json.dumps(line), file=file)
    if status:
        summary = {"format_version": 1, "status": status, "world_size": 1, "eval_return": score}
        (run / "summary.json").write_text(json.dumps(summary | summary_fields))
    return run
