"""Turns what `check-env` measured into warnings and settings."""

import math
from collections.abc import Iterator
from typing import Any

from hvd_rl.agents.agent import make_agent
from hvd_rl.config.settings import Config
from hvd_rl.datasets.spaces.task_matching import describe_actions, presets_for
from hvd_rl.specs.spaces import TaskSpec

# A rough allowance for one exchange with an actor: a call of a small policy, and two messages.
_EXCHANGE_SECONDS = 0.0005
_MOST_PROCESSES = 64
_BARRIER_SHARE = 0.1  # of a round, that actors may spend waiting for the slowest
_MOST_STEPS_PER_ENV = 256  # a round is also the policy's lag
_TIMEOUT_MARGIN = 5

_SEEDING = {
    "global": "The env ignores the seed of reset for some of its draws, and takes them from Python's or "
    "NumPy's global generator. Actors seed those, so a run repeats, but only with the same envs in each "
    "process. Draw from self.np_random to be free of that.",
    "unrepeatable": "The env ignores its seed: the same seed and actions gave different episodes, so runs "
    "may not repeat. Call super().reset(seed=seed), draw from self.np_random, and keep no state across resets.",
    "constant": "The env ignores its seed, or has no randomness: other seeds gave the same first {steps:,} "
    "steps. Every env then starts alike, and the agent may learn one path by heart.",
}


def warnings_about(report: dict[str, Any], task: TaskSpec, config: Config) -> Iterator[str]:
    if report["seeding"] in _SEEDING:
        yield _SEEDING[report["seeding"]].format(steps=report["replayed_steps"])
    for found in report["outside_space"]:
        yield (
            f"{found['field']} was outside its space in {found['count']:,} of {report['observations']:,} "
            f"observations: element {found['element']} was {found['value']:g}, not in {found['bounds']}. "
            "Widen the space, or clip the values."
        )
    if not (agent := make_agent(config.agent)).takes(task.action):
        yield (
            f"The env has {describe_actions(task.action)}, which {config.agent.name} does not take. "
            f"Use the preset {presets_for(task.action, online=config.online)}."
        )
    elif config.online and (caution := agent._action_caution(task.action)):
        yield caution
    if not report["episodes"]:
        yield f"No episode ended in {report['steps']:,} steps. If none ever does, set env.max_episode_steps."


def suggest_settings(report: dict[str, Any], config: Config, free_memory_mb: float) -> dict[str, int]:
    """Overrides for a job on this host alone. The envs and the round are never made smaller."""
    step, reset = report["step_seconds"], report["reset_seconds"]
    resets_per_step = report["episodes"] / report["steps"]
    seconds = step["mean"] + resets_per_step * reset["mean"]
    deviation = math.sqrt(step["std"] ** 2 + resets_per_step * (1 - resets_per_step) * reset["mean"] ** 2)
    if vector := report.get("vector"):
        seconds, deviation = 1 / vector["steps_per_second"], 0
    processes = _processes(report, seconds, free_memory_mb)
    envs = math.ceil(config.actors.envs / processes) * processes
    # Among n sums of k steps, the slowest lags the mean by about deviation * sqrt(2 k ln n).
    typical = max(seconds, _EXCHANGE_SECONDS)
    even_after = 2 * math.log(processes) * (deviation / typical / _BARRIER_SHARE) ** 2
    per_env = min(math.ceil(even_after * processes / envs), _MOST_STEPS_PER_ENV)
    unit = math.lcm(envs, make_agent(config.agent).sampler.cadence(config).round_multiple)
    steps = max(config.train.round_env_steps, per_env * envs)
    settings = {"actors.envs": envs, "actors.processes": processes}
    if config.online:
        settings["train.round_env_steps"] = math.ceil(steps / unit) * unit
    if (patience := _TIMEOUT_MARGIN * max(step["max"], reset["max"])) > config.actors.timeout_seconds:
        settings["actors.timeout_seconds"] = math.ceil(patience)
    return settings


def _processes(report: dict[str, Any], seconds: float, free_memory_mb: float) -> int:
    """As many as the cores, the acting thread and the memory can serve. Powers of two divide batches."""
    cores = report["cores"]
    if seconds < _EXCHANGE_SECONDS:
        most = cores / 2  # the networks are the slow part, and groups of envs save them calls
    else:
        # What a simulator's own processes compute is not measured, so they are taken to be busy.
        busy = 1.0 if report["child_processes"] else report["cpu_share"]
        most = min(max(cores - 1, 1) / max(busy, 1e-3), max(seconds / _EXCHANGE_SECONDS, cores / 2))
    # Evaluation may have as many actors again, and half of the memory is left to the learner.
    room = min(free_memory_mb / 4 / max(report["actor_memory_mb"], 1), _MOST_PROCESSES)
    return 2 ** min(round(math.log2(max(most, 1))), int(math.log2(max(room, 1))))
