"""Run folders without the training, and commands without a new interpreter."""

import json

import numpy as np
from typer.testing import CliRunner

import hvd_rl
from hvd_rl.cli.main import app
from hvd_rl.envs.space_reading import action_spec, observation_spec
from hvd_rl.runs.config_file import write_config
from hvd_rl.runs.policy_file import PolicyFile, policy_path, write_policy
from hvd_rl.specs.spaces import TaskSpec
from tests.support.networks import arrays_of, network_of


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def task_of(observations, actions, *, masked=False):
    return TaskSpec(observation_spec(observations), action_spec(actions), masked)


def policy_run(run, task, *overrides, preset="cartpole", frames=1, best=False):
    """Every weight is random and large enough for the action to depend on the observation."""
    config, generator = hvd_rl.load_config(preset, overrides), np.random.default_rng(int(best))
    network = network_of(config.agent, task, frames)
    weights = [
        generator.normal(0, 1.5 / np.sqrt(np.prod(w.shape[:-1])) if w.ndim > 1 else 0.1, w.shape) + (w == 1)
        if w.ndim
        else np.array(2.0)  # the limit of a standardised feature
        for w in arrays_of(network)
    ]
    run.mkdir(parents=True, exist_ok=True)
    write_config(run, config)
    named = dict(zip(network.named_weights, map(np.float32, weights), strict=True))
    write_policy(policy_path(run, best=best), PolicyFile(task, frames, named, 7))
    return run


def logged_run(run, score, *overrides, preset="cartpole", status="finished", lines=10, **facts):
    """Its training return rises in a straight line to `score`, at 100 steps and 2 seconds a line."""
    run.mkdir(parents=True)
    write_config(run, hvd_rl.load_config(preset, overrides))
    with (run / "metrics.jsonl").open("w") as file:
        for n in range(1, lines + 1):
            line = {"env_steps": 100 * n, "updates": 10 * n, "seconds": 2 * n, "train/loss": 1 / n}
            line |= {
                "time/learning_seconds": n,
                "time/allreduce_seconds": n / 4,
                "time/waiting_seconds": n / 2,
            }
            print(json.dumps(line | ({} if score is None else {"train/return": score * n / 10})), file=file)
    if status:
        summary = {"format_version": 1, "status": status, "world_size": 1, "eval_return": score}
        (run / "summary.json").write_text(json.dumps(summary | facts))
    return run
