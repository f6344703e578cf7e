"""The half of `check-env` that runs inside an actor: plays random legal actions and notes what the env does."""

import contextlib
import hashlib
import platform
import resource
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from hvd_rl.actors import channel
from hvd_rl.actors.stepping.stepper import Stepper, seed_global_generators
from hvd_rl.envs.info_metrics import numeric_keys
from hvd_rl.errors import InputError
from hvd_rl.specs.randomness import seeds
from hvd_rl.specs.spaces import ActionSpec, ObservationSpec

_MOST_STEPS = 5000
_LEAST_STEPS = 3
_OTHER_SEEDS = 3  # an env with few starts may well repeat one under a single other seed
_REPLAYS = 3 + 2 * _OTHER_SEEDS  # together they take about as long as the timing did


def probe(stepper: Stepper, seed: int, seconds: float) -> dict[str, Any]:
    """Steps go through the stepper, so whatever would end a training run raises the same error here."""
    env = stepper.envs[0]
    stepper.envs[0] = watch = _Watch(env, stepper.task.observation)
    player, deadline = _Player(stepper, seed), time.monotonic() + seconds
    player.reset(seed)
    rewards: list[float] = []
    lengths, terminations = [], 0
    while len(rewards) < _LEAST_STEPS or (len(rewards) < _MOST_STEPS and time.monotonic() < deadline):
        row = player.step()[0]
        rewards.append(float(row["reward"]))
        if row["ended"]:
            lengths.append(int(row["length"]))
            terminations += watch.terminated
    stepper.warn(*stepper.info_metrics.warnings(final=True))
    seen = {
        "versions": {
            "python": platform.python_version(),
            "numpy": np.__version__,
            "gymnasium": gym.__version__,
        },
        "observation_space": _one_line(env.observation_space),
        "action_space": _one_line(env.action_space),
        "steps": len(rewards),
        "step_seconds": _spread(watch.step_seconds),
        "reset_seconds": _spread(watch.reset_seconds),
        "cpu_share": min(1.0, watch.cpu_seconds / sum(watch.step_seconds + watch.reset_seconds)),
        "episodes": len(lengths),
        "terminated": terminations,
        "episode_length": float(np.mean(lengths)) if lengths else None,
        "reward": {"min": min(rewards), "max": max(rewards)},
        "info_keys": sorted(watch.info_keys),
    }
    replayed = max(_LEAST_STEPS, len(rewards) // _REPLAYS)
    seen |= {"seeding": _seeding(stepper, watch, seed, replayed), "replayed_steps": replayed}
    return seen | {"observations": watch.observations, "outside_space": list(watch.outside.values())}


def probe_vector(stepper: Stepper, seed: int, seconds: float) -> dict[str, Any]:
    """Plays all the envs of a vector env, as training would."""
    player, calls, steps = _Player(stepper, seed, len(stepper.ids)), 0, 0
    player.reset(seed)
    began = time.monotonic()
    while calls < _LEAST_STEPS or (calls < _MOST_STEPS and time.monotonic() < began + seconds):
        calls, steps = calls + 1, steps + int(np.count_nonzero(player.step()["kind"]))
    return {
        "envs": len(stepper.ids),
        "runs_ahead": stepper.runs_ahead,
        "steps_per_second": steps / (time.monotonic() - began),
    }


def _seeding(stepper: Stepper, watch: "_Watch", seed: int, steps: int) -> str:
    """Replays the same actions while the seed of `reset` and that of the global generators vary in turn."""

    def digest(reset_seed: int, global_seed: int) -> bytes:
        watch.global_seed = global_seed
        player, seen = _Player(stepper, seed), hashlib.sha256()
        for step in range(steps + 1):
            rows = player.step() if step else player.reset(reset_seed)
            for name in ("reward", "ended", *(field.name for field in stepper.task.observation.fields)):
                seen.update(rows[name].tobytes())
        return seen.digest()

    first, others = digest(seed, seed), seeds(seed, "check", np.arange(_OTHER_SEEDS)).tolist()
    if any(digest(seed, seed) != first for _ in range(2)):
        return "unrepeatable"
    if any(digest(seed, other) != first for other in others):
        return "global"
    return "obeyed" if any(digest(other, seed) != first for other in others) else "constant"


class _Player:
    """Gives a stepper's envs their orders."""

    def __init__(self, stepper: Stepper, seed: int, envs: int = 1) -> None:
        self._stepper, self._random = stepper, np.random.default_rng(seed)
        self._orders = np.zeros(envs, channel.order_dtype(stepper.task))
        self._masks = np.ones((envs, stepper.task.action.count), bool)

    def reset(self, seed: int) -> np.ndarray:
        self._orders["op"], self._orders["seed"] = channel.RESET, seed + np.arange(len(self._orders))
        return self._obey()

    def step(self) -> np.ndarray:
        self._orders["op"], self._orders["action"] = channel.STEP, self._actions(self._stepper.task.action)
        return self._obey()

    def _obey(self) -> np.ndarray:
        rows = self._stepper.obey(self._orders)
        if self._stepper.task.masked:
            self._masks[rows["env"]] = rows["mask"]  # of two rows of an env, the later counts
        return rows

    def _actions(self, spec: ActionSpec) -> Any:
        draws = self._random.random(self._masks.shape)
        if spec.low:
            low, high = spec.finite_bounds
            return low + draws * (high - low)
        parts = np.split(np.where(self._masks, draws, -1), np.cumsum(spec.counts[:-1], dtype=int), axis=1)
        return parts[0].argmax(1) if spec.discrete else np.stack([part.argmax(1) for part in parts], 1)


class _Watch(gym.Wrapper):
    """Times the env alone, and compares what it returns with the bounds of its space."""

    def __init__(self, env: gym.Env, spec: ObservationSpec) -> None:
        super().__init__(env)
        self.step_seconds: list[float] = []
        self.reset_seconds: list[float] = []
        self.cpu_seconds, self.observations, self.terminated = 0.0, 0, False
        self.outside: dict[str, dict[str, Any]] = {}
        self.info_keys: set[str] = set()  # those with a number at the end of an episode
        self.global_seed: int | None = None
        self._observations, self._bounds = spec, []
        for field in spec.fields:
            space: Any = env.observation_space
            for key in field.path:
                space = space[key]
            self._bounds.append(_bounds(space))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None and self.global_seed is not None:
            seed_global_generators(self.global_seed)
        return self._timed(lambda: self.env.reset(seed=seed), self.reset_seconds)

    def step(self, action: Any) -> Any:
        result = self._timed(lambda: self.env.step(action), self.step_seconds)
        if isinstance(result, tuple) and len(result) == 5 and (result[2] or result[3]):
            self.terminated = bool(result[2])
            self.info_keys.update(numeric_keys(result[4]))
        return result

    def _timed(self, call: Callable[[], Any], times: list[float]) -> Any:
        waits, cpu, began = _waits(), time.process_time(), time.perf_counter()
        result = call()
        times.append(time.perf_counter() - began)
        # A call that never waited was computing throughout, however little of a core a busy host gave it.
        self.cpu_seconds += time.process_time() - cpu if _waits() > waits else times[-1]
        self.observations += 1
        # The stepper has the right words for a malformed result.
        with contextlib.suppress(InputError, LookupError, TypeError, ValueError):
            self._compare(result[0])
        return result

    def _compare(self, observation: Any) -> None:
        spec = self._observations
        for field, bounds, leaf in zip(spec.fields, self._bounds, spec.flatten(observation), strict=True):
            if bounds is None:
                continue
            # As it will be stored: a float64 0.1 is within a float32 space that ends at 0.1.
            with np.errstate(all="ignore"):
                values, (low, high) = leaf.astype(field.dtype).ravel(), bounds
            if (beyond := (values < low) | (values > high)).any():
                at = int(beyond.argmax())
                example = {"value": float(values[at]), "bounds": f"[{low[at]:g}, {high[at]:g}]"}
                first = {"field": field.name, "element": at, **example, "count": 0}
                self.outside.setdefault(field.name, first)["count"] += 1


def _waits() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def _bounds(space: gym.Space) -> tuple[np.ndarray, np.ndarray] | None:
    """None for the discrete spaces, which the stepper guards."""
    if isinstance(space, gym.spaces.Box):
        return space.low.ravel(), space.high.ravel()
    if isinstance(space, gym.spaces.MultiBinary):
        return np.zeros(space.shape).ravel(), np.ones(space.shape).ravel()
    return None


def _spread(seconds: list[float]) -> dict[str, float]:
    return {"mean": float(np.mean(seconds)), "std": float(np.std(seconds)), "max": max(seconds)}


def _one_line(space: gym.Space) -> str:
    with np.printoptions(precision=3, threshold=12, suppress=True):
        return " ".join(str(space).split())
