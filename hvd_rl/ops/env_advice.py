"""Turns what `check-env` measured into warnings and settings."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from hvd_rl.agents.registry import make_agent
from hvd_rl.config.settings import Config

Report = dict[str, Any]  # what `check-env --json` prints

# A rough allowance for one exchange with an actor: a call of a small policy, and two messages.
_EXCHANGE_SECONDS = 0.0005
_MOST_PROCESSES = 64
_BARRIER_SHARE = 0.1  # of a round, that actors may spend waiting for the slowest
_MOST_STEPS_PER_ENV = 256  # a round is also the policy's lag
_TIMEOUT_MARGIN = 5  # times the longest step or reset

_SEEDING_WARNINGS = {
    "global": "The env ignores the seed of reset for some of its draws, and takes them from Python's or "
    "NumPy's global generator. Actors seed those, so a run repeats, but only with the same envs in each "
    "process. Draw from self.np_random to be free of that.",
    "unrepeatable": "The env ignores its seed: the same seed and actions gave different episodes, so runs "
    "may not repeat. Call super().reset(seed=seed), draw from self.np_random, and keep no state across resets.",
    "constant": "The env ignores its seed, or has no randomness: other seeds gave the same first {steps:,} "
    "steps. Every env then starts alike, and the agent may learn one path by heart.",
}


def warnings_about(report: Report) -> Iterator[str]:
    """Yields the warnings that only `check-env` gives. The others come from the actor, as in training."""
    if report["seeding"] in _SEEDING_WARNINGS:
        yield _SEEDING_WARNINGS[report["seeding"]].format(steps=report["replayed_steps"])
    for example in report["outside_space"]:
        yield (
            f"{example['field']} was outside its space in {example['count']:,} of {report['observations']:,} "
            f"observations: element {example['element']} was {example['value']:g}, not in {example['bounds']}. "
            "Widen the space, or clip the values."
        )
    if not report["episodes"]:
        yield f"No episode ended in {report['steps']:,} steps. If none ever does, set env.max_episode_steps."


def suggest_settings(report: Report, config: Config, free_memory_mb: float) -> dict[str, int]:
    """Returns overrides for a job on this host alone. The envs and the round are never made smaller."""
    step_time = _step_time(report)
    processes = _process_count(report, step_time.mean, free_memory_mb)
    envs = _round_up(config.actors.envs, multiple=processes)
    settings = {"actors.envs": envs, "actors.processes": processes}
    if config.online:
        settings["train.round_env_steps"] = _round_env_steps(config, step_time, envs, processes)
    timeout = _TIMEOUT_MARGIN * max(report["step_seconds"]["max"], report["reset_seconds"]["max"])
    if timeout > config.actors.timeout_seconds:
        settings["actors.timeout_seconds"] = math.ceil(timeout)
    return settings


class _StepTime(NamedTuple):
    """The seconds that one env step takes, with its share of the resets."""

    mean: float
    std: float


def _step_time(report: Report) -> _StepTime:
    if vector := report.get("vector"):
        return _StepTime(mean=1 / vector["steps_per_second"], std=0)
    step = report["step_seconds"]
    reset_seconds = report["reset_seconds"]["mean"]
    reset_chance = report["episodes"] / report["steps"]
    variance = step["std"] ** 2 + reset_chance * (1 - reset_chance) * reset_seconds**2
    return _StepTime(mean=step["mean"] + reset_chance * reset_seconds, std=math.sqrt(variance))


def _process_count(report: Report, step_seconds: float, free_memory_mb: float) -> int:
    """Returns as many actors as the cores, the acting thread and the memory can serve.

    It is a power of two, so that it divides the usual batch sizes.
    """
    cores = report["cores"]
    if step_seconds < _EXCHANGE_SECONDS:
        useful = cores / 2  # the networks are the slow part, and groups of envs save them calls
    else:
        # What a simulator's own processes compute is not measured, so they are taken to be busy.
        cpu_share = 1.0 if report["child_processes"] else report["cpu_share"]
        cores_can_run = max(cores - 1, 1) / max(cpu_share, 1e-3)
        acting_can_serve = max(step_seconds / _EXCHANGE_SECONDS, cores / 2)
        useful = min(cores_can_run, acting_can_serve)
    # Evaluation may have as many actors again, and half of the memory is left to the learner.
    allowed = min(free_memory_mb / 4 / max(report["actor_memory_mb"], 1), _MOST_PROCESSES)
    nearest_useful_exponent = round(math.log2(max(useful, 1)))
    highest_allowed_exponent = int(math.log2(max(allowed, 1)))
    return 2 ** min(nearest_useful_exponent, highest_allowed_exponent)


def _round_env_steps(config: Config, step_time: _StepTime, envs: int, processes: int) -> int:
    """Returns a round so long that uneven steps average out, since a round waits for its slowest actor."""
    # Among n sums of k steps, the slowest lags the mean by about std * sqrt(2 k ln n). This solves for the k at
    # which that lag is `_BARRIER_SHARE` of the round.
    step_seconds = max(step_time.mean, _EXCHANGE_SECONDS)
    steps_per_actor = 2 * math.log(processes) * (step_time.std / step_seconds / _BARRIER_SHARE) ** 2
    steps_per_env = min(math.ceil(steps_per_actor * processes / envs), _MOST_STEPS_PER_ENV)
    steps = max(config.train.round_env_steps, steps_per_env * envs)
    agent_multiple = make_agent(config.agent).sampler.cadence(config).round_multiple
    return _round_up(steps, multiple=math.lcm(envs, agent_multiple))


def _round_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple
