"""The half of `check-env` that runs inside an actor: plays random legal actions, and measures the env.

All steps go through the stepper, so whatever would end a training run raises the same error here. The results are
parts of what `check-env --json` prints.
"""

import contextlib
import itertools
import platform
import resource
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from hvd_rl.actors.stepping.random_player import random_play, random_player
from hvd_rl.actors.stepping.stepper import Stepper, seed_global_generators
from hvd_rl.envs.info_metrics import numeric_keys
from hvd_rl.envs.space_reading import field_bounds
from hvd_rl.errors import InputError
from hvd_rl.specs.randomness import seeds
from hvd_rl.specs.rows import NO_STEP, TERMINAL
from hvd_rl.specs.spaces import ObservationSpec

_MOST_STEPS = 5000
_LEAST_STEPS = 3
_REPEATS = 2  # of the first replay, with the same seeds
_OTHER_SEEDS = 3  # an env with few starts may well repeat one under a single other seed
_REPLAYS = 1 + _REPEATS + 2 * _OTHER_SEEDS


def probe_single_env(stepper: Stepper, seed: int, seconds: float) -> dict[str, Any]:
    """Times the stepper's one env for at most `seconds`, then tests its seeding. Returns the measurements."""
    env = stepper.envs[0]
    monitor = _Monitor(env, stepper.task.observation)
    stepper.envs[0] = monitor
    stepper.wrap_remade_env = monitor.around
    measurements = {
        "versions": {
            "python": platform.python_version(),
            "numpy": np.__version__,
            "gymnasium": gym.__version__,
        },
        **_time_random_play(stepper, monitor, seed, seconds),
    }
    # All replays together take about as long as the timing did.
    replayed_steps = max(_LEAST_STEPS, measurements["steps"] // _REPLAYS)
    seeding = _seeding_verdict(stepper, monitor, seed, replayed_steps)
    return measurements | {
        "seeding": seeding,
        "replayed_steps": replayed_steps,
        "observations": monitor.observation_count,
        "outside_space": list(monitor.outside_space.values()),
    }


def probe_vector_env(stepper: Stepper, seed: int, seconds: float) -> dict[str, Any]:
    """Plays all the envs of a vector env, as training would, and returns their rate."""
    env_count = len(stepper.env_ids)
    player = random_player(stepper, seed, env_count)
    player.reset(seed)
    calls = 0
    steps = 0
    began = time.monotonic()
    while _should_go_on(calls, began + seconds):
        calls += 1
        steps += int(np.count_nonzero(player.step()["kind"]))  # a reset's row is NO_STEP, which is 0
    return {
        "envs": env_count,
        "runs_ahead": stepper.runs_ahead,
        "steps_per_second": steps / (time.monotonic() - began),
    }


def _should_go_on(steps: int, deadline: float) -> bool:
    return steps < _LEAST_STEPS or (steps < _MOST_STEPS and time.monotonic() < deadline)


def _time_random_play(stepper: Stepper, monitor: "_Monitor", seed: int, seconds: float) -> dict[str, Any]:
    player = random_player(stepper, seed)
    deadline = time.monotonic() + seconds
    player.reset(seed)
    rewards: list[float] = []
    episode_lengths = []
    terminations = 0
    while _should_go_on(len(rewards), deadline):
        for row in player.step():
            if row["kind"] != NO_STEP:
                rewards.append(float(row["reward"]))
            if row["ended"]:
                episode_lengths.append(int(row["length"]))
                terminations += int(row["kind"] == TERMINAL)
    stepper.warn(*stepper.info_metrics.warnings(final=True))
    return {
        "observation_space": _on_one_line(monitor.env.observation_space),
        "action_space": _on_one_line(monitor.env.action_space),
        "steps": len(rewards),
        "step_seconds": _summary(monitor.step_seconds),
        "reset_seconds": _summary(monitor.reset_seconds),
        "cpu_share": min(1.0, monitor.cpu_seconds / sum(monitor.step_seconds + monitor.reset_seconds)),
        "episodes": len(episode_lengths),
        "terminated": terminations,
        "episode_length": float(np.mean(episode_lengths)) if episode_lengths else None,
        "reward": {"min": min(rewards), "max": max(rewards)},
        "info_keys": sorted(monitor.info_keys),
    }


def _seeding_verdict(stepper: Stepper, monitor: "_Monitor", seed: int, steps: int) -> str:
    """Returns what decides the env's randomness: "obeyed", "global", "unrepeatable" or "constant".

    The same actions are replayed, while the seed of the global generators and that of `reset` vary in turn.
    """

    def replay(*, reset_seed: int, global_seed: int) -> list[bytes]:
        monitor.global_seed = global_seed
        return list(itertools.islice(random_play(stepper, seed, reset_seed=reset_seed), steps + 1))

    first = replay(reset_seed=seed, global_seed=seed)
    other_seeds = seeds(seed, "check", np.arange(_OTHER_SEEDS)).tolist()
    if any(replay(reset_seed=seed, global_seed=seed) != first for _ in range(_REPEATS)):
        return "unrepeatable"
    if any(replay(reset_seed=seed, global_seed=other) != first for other in other_seeds):
        return "global"
    if any(replay(reset_seed=other, global_seed=seed) != first for other in other_seeds):
        return "obeyed"
    return "constant"


class _Monitor(gym.Wrapper):
    """Times the env without the stepper's work, and compares its observations with the bounds of their space."""

    def __init__(self, env: gym.Env, spec: ObservationSpec) -> None:
        super().__init__(env)
        self.global_seed: int | None = None  # if set, a seeded reset gives the global generators this seed
        self.step_seconds: list[float] = []
        self.reset_seconds: list[float] = []
        self.cpu_seconds = 0.0
        self.observation_count = 0
        self.outside_space: dict[str, dict[str, Any]] = {}  # by field: the first example, and a count
        self.info_keys: set[str] = set()  # those with a number at the end of an episode
        self._observation_spec = spec
        self._bounds = [field_bounds(field, env.observation_space) for field in spec.fields]

    def around(self, env: gym.Env) -> gym.Env:
        """Returns this monitor, with `env` in place of the env that it has measured so far."""
        self.env = env
        return self

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None and self.global_seed is not None:
            seed_global_generators(self.global_seed)
        return self._measure(lambda: self.env.reset(seed=seed), self.reset_seconds)

    def step(self, action: Any) -> Any:
        result = self._measure(lambda: self.env.step(action), self.step_seconds)
        if isinstance(result, tuple) and len(result) == 5:
            _, _, terminated, truncated, info = result
            if terminated or truncated:
                self.info_keys.update(numeric_keys(info))
        return result

    def _measure(self, call: Callable[[], Any], durations: list[float]) -> Any:
        """Returns the result of the env's `reset` or `step`, and appends its seconds to `durations`."""
        waits_before = _voluntary_context_switches()
        cpu_before = time.process_time()
        began = time.perf_counter()
        result = call()
        seconds = time.perf_counter() - began
        durations.append(seconds)
        if _voluntary_context_switches() > waits_before:
            self.cpu_seconds += time.process_time() - cpu_before
        else:
            # A call that never waited was computing throughout, however little of a core a busy host gave it.
            self.cpu_seconds += seconds
        self.observation_count += 1
        # A malformed result is left to the stepper, which has the right message for it.
        with contextlib.suppress(InputError, LookupError, TypeError, ValueError):
            self._check_bounds(observation=result[0])
        return result

    def _check_bounds(self, observation: Any) -> None:
        spec = self._observation_spec
        for field, bounds, leaf in zip(spec.fields, self._bounds, spec.flatten(observation), strict=True):
            if bounds is None:
                continue
            low, high = bounds
            # Values are compared as they will be stored: a float64 0.1 is within a float32 space that ends at 0.1.
            with np.errstate(all="ignore"):
                values = leaf.astype(field.dtype).ravel()
            outside = (values < low) | (values > high)
            if outside.any():
                element = int(outside.argmax())
                example = {
                    "field": field.name,
                    "element": element,
                    "value": float(values[element]),
                    "bounds": f"[{low[element]:g}, {high[element]:g}]",
                    "count": 0,
                }
                self.outside_space.setdefault(field.name, example)["count"] += 1


def _voluntary_context_switches() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def _summary(seconds: list[float]) -> dict[str, float]:
    return {"mean": float(np.mean(seconds)), "std": float(np.std(seconds)), "max": max(seconds)}


def _on_one_line(space: gym.Space) -> str:
    with np.printoptions(precision=3, threshold=12, suppress=True):
        return " ".join(str(space).split())
