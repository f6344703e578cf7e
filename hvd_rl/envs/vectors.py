"""Finds out how a Gymnasium vector env resets, and reads one env's part of what it returns."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array

from hvd_rl.errors import InputError

# The values of Gymnasium's AutoresetMode, which its release 1.0 lacks.
NEXT_STEP = "NextStep"
SAME_STEP = "SameStep"
DISABLED = "Disabled"
UNKNOWN_MODE = (
    "it does not state when it resets an env that has ended, and a wrong guess would spoil the first step of every "
    "episode. Set env.autoreset_mode to SameStep if the call that ends an episode already returns the next one's "
    "first observation, to NextStep if the following call does, or to Disabled if only reset does."
)
_FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation", "terminal_observation")


def stated_autoreset_mode(env: VectorEnv) -> str | None:
    """Returns the mode that the env states, if any.

    The attribute comes first, since SyncVectorEnv's metadata is that of its envs' class, which others share.
    """
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return getattr(mode, "value", mode)


def autoreset_mode(env: VectorEnv) -> str:
    """Returns the stated mode, or else Gymnasium's default. Raises an InputError for an unknown one."""
    mode = stated_autoreset_mode(env) or NEXT_STEP
    if mode not in (NEXT_STEP, SAME_STEP, DISABLED):
        raise InputError(f"its autoreset_mode is {mode!r}, and should be a gymnasium.vector.AutoresetMode.")
    return mode


def has_known_mode(env: VectorEnv) -> bool:
    """Returns whether the env states its mode, or is of a library whose releases without one all use the default."""
    is_gymnasiums = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
    is_of_known_library = any(is_from(package, env) for package in ("envpool", "ale_py", "gymnasium.envs"))
    return bool(stated_autoreset_mode(env)) or is_gymnasiums or is_of_known_library


def state_autoreset_mode(env: VectorEnv, mode: str) -> None:
    """Puts `env.autoreset_mode` into the env's metadata, where Gymnasium's wrappers look for it too."""
    stated = stated_autoreset_mode(env)
    if stated not in (None, mode):
        raise InputError(
            f"it states the autoreset mode {stated}, and env.autoreset_mode is {mode}. Correct one."
        )
    as_mode = getattr(gym.vector, "AutoresetMode", str)
    for layer in (env.unwrapped, env):
        layer.metadata = {**layer.metadata, "autoreset_mode": as_mode(mode)}


def require_whole_batches(env: VectorEnv) -> None:
    """Raises an InputError for an EnvPool or ale-py env that answers for only the first of its envs to finish."""
    innermost: Any = env.unwrapped
    if is_from("envpool", env):
        library = "EnvPool"
        batch_size = innermost.config["batch_size"]
    elif is_from("ale_py", env):
        library = "ale-py"
        batch_size = innermost.batch_size
    else:
        return
    if 0 < batch_size < env.num_envs:
        raise InputError(
            f"it is in {library}'s asynchronous mode: with batch_size={batch_size}, a call answers for only some "
            f"of its {env.num_envs} envs. Leave batch_size out. To keep slow envs from holding up the others, "
            "raise actors.processes."
        )


def is_from(package: str, env: gym.Env | VectorEnv) -> bool:
    """Returns whether the innermost env is of a class from `package`, or of a subclass."""
    return any(base.__module__.startswith(package) for base in type(env.unwrapped).__mro__)


def obeys_reset_mask(env: VectorEnv) -> bool:
    """Returns whether an ended env is known to be reset alone on request, and then not again by the next step.

    Trying it out would prove nothing: an env that ignores the mask may show the same observations after a reset.
    """
    *wrappers, innermost = _vector_layers(env)
    if is_from("envpool", env):
        return (
            not wrappers
        )  # a wrapper expects a row for every env, and EnvPool returns only those that it reset
    is_known_class = isinstance(innermost, SyncVectorEnv | AsyncVectorEnv) or is_from("ale_py", env)
    is_recent = hasattr(innermost, "autoreset_mode")  # Gymnasium 1.0 has neither this nor the mask
    return is_known_class and is_recent and all(map(_passes_reset_mask, wrappers))


def _passes_reset_mask(wrapper: VectorEnv) -> bool:
    """Returns whether the wrapper is known to keep no state that a reset of some envs would spoil."""
    if getattr(wrapper, "passes_reset_mask", False):
        return True
    wrapper_class = type(wrapper)
    if wrapper_class is gym.wrappers.vector.RecordEpisodeStatistics:
        return True
    # Otherwise it has to take both methods unchanged from Gymnasium's base classes.
    base_module = VectorWrapper.__module__
    return wrapper_class.step.__module__ == base_module and wrapper_class.reset.__module__ == base_module


def _vector_layers(env: VectorEnv) -> list[VectorEnv]:
    """Returns the wrappers, outermost first, and then the env itself."""
    if isinstance(env, VectorWrapper):
        return [env, *_vector_layers(env.env)]
    return [env]


class _OptionsThatSurvivePop(dict):
    """Reset options that keep their mask.

    SyncVectorEnv pops it, after which a wrapper above would take all of its envs for reset.
    """

    def pop(self, key: Any, *default: Any) -> Any:
        return self.get(key, *default)


def reset_some(env: VectorEnv, reset_mask: np.ndarray) -> tuple[Any, dict[str, Any]]:
    if isinstance(env, VectorWrapper):
        return env.reset(options=_OptionsThatSurvivePop(reset_mask=reset_mask))
    return env.reset(options={"reset_mask": reset_mask})


def reset_all(env: VectorEnv, seeds: list[int]) -> tuple[Any, dict[str, Any]]:
    """Resets each env with its own seed where that is possible, so that it starts as it would alone.

    The API promises only that one seed is taken, so any other vector env gets the first.
    """
    seed: Any
    if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        seed = seeds
    elif is_from("ale_py", env):
        seed = np.array(seeds)
    else:
        seed = seeds[0]
    return env.reset(seed=seed)


def find_mask_method(env: VectorEnv, name: str) -> Callable[[], Any] | None:
    """Returns a function that gives every env's mask, if the vector env or each of its envs has that attribute."""
    owner = next((layer for layer in _vector_layers(env) if hasattr(layer, name)), None)
    if owner is not None:
        if callable(getattr(owner, name)):
            return getattr(owner, name)
        return lambda: getattr(owner, name)
    innermost = env.unwrapped
    if not isinstance(innermost, SyncVectorEnv | AsyncVectorEnv):
        return None
    if all(innermost.call("has_wrapper_attr", name)):
        return lambda: innermost.call(name)
    return None


def info_of(info: Mapping[str, Any], env: int, env_count: int) -> dict[str, Any]:
    """Returns one env's part of a vector env's info, in which `_key` flags the envs that have `key`."""
    env_info = {}
    for key, value in info.items():
        holds_flags = str(key).startswith("_") and str(key)[1:] in info
        if holds_flags:
            continue
        envs_with_key = info.get(f"_{key}")
        if envs_with_key is not None and not envs_with_key[env]:
            continue
        if isinstance(value, Mapping):
            env_info[key] = info_of(value, env, env_count)
        else:
            is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
            env_info[key] = value[env] if is_sequence and len(value) == env_count else value
    return env_info


def final_info_of(info: Mapping[str, Any], env: int, env_count: int) -> dict[str, Any]:
    """Returns an ended env's last info under same-step autoreset."""
    env_info = info_of(info, env, env_count)
    # RecordEpisodeStatistics puts its entry beside `final_info`.
    beside = {"episode": env_info["episode"]} if "episode" in env_info else {}
    return beside | (env_info.get("final_info") or {})


def observation_of(space: gym.Space, observations: Any, env: int) -> Any:
    """Returns one env's part of a batch of observations. `space` is that of a single env."""
    if isinstance(space, gym.spaces.Dict):
        return {key: observation_of(child, observations[key], env) for key, child in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(
            observation_of(child, part, env) for child, part in zip(space, observations, strict=True)
        )
    return observations[env]


def final_observation(space: gym.Space, info: Mapping[str, Any], env: int, *, terminated: bool) -> Any:
    """Returns an ended env's last observation under same-step autoreset, or None if the info lacks it.

    Nothing is learned from the last observation of an episode that `terminated`. For another it raises a ValueError.
    """
    final_observations = next((info[key] for key in _FINAL_OBSERVATION_KEYS if key in info), None)
    observation = None
    if isinstance(final_observations, Mapping | tuple):  # batched as the observations are
        observation = observation_of(space, final_observations, env)
    elif final_observations is not None:
        observation = final_observations[env]  # an array, perhaps of objects
    if observation is None and not terminated:
        raise ValueError(
            "it resets an env in the step that truncates its episode, so the last observation, whose value the "
            'agent needs, is lost. Give the batch from before the reset in info["final_obs"].'
        )
    return observation


class VectorAsSingleEnv(gym.Env):
    """A vector env of one, as a single env: for episodes that are seeded, cut short and left idle on their own.

    A mask that a method gives goes into the info. `mask_name` is that method's name, if it is not the usual one.
    """

    def __init__(self, vector: VectorEnv, mask_name: str | None = None) -> None:
        self.vector = vector
        self._same_step = autoreset_mode(vector) == SAME_STEP
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space
        self.metadata = vector.metadata
        self.render_mode = vector.render_mode
        self._mask_method = find_mask_method(vector, mask_name or "action_masks")
        self._mask_key = mask_name or "action_mask"
        # The first observation and info of the episode that same-step autoreset has already begun.
        self._pending_start: tuple[Any, dict[str, Any]] | None = None
        # Where episodes are lives, these go on to the next only by a step: `reset` begins a new game.
        is_atari = is_from("envpool.atari", vector) or is_from("ale_py", vector)
        self._autoresets_lives = self.may_have_lives() and is_atari and autoreset_mode(vector) == NEXT_STEP
        self._awaits_next_life = False

    def may_have_lives(self) -> bool:
        return True

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        pending_start = self._pending_start
        self._pending_start = None
        awaits_next_life = self._awaits_next_life
        self._awaits_next_life = False
        if seed is None and not options:
            if pending_start:
                return pending_start
            if awaits_next_life:
                ignored_actions = np.zeros_like([self.action_space.sample()])
                observations, _, _, _, infos = self.vector.step(ignored_actions)
                return self._unbatch(observations, infos)
        observations, infos = self.vector.reset(seed=seed, options=options)
        return self._unbatch(observations, infos)

    def step(self, action: Any) -> Any:
        empty: Any = create_empty_array(self.action_space, 1)
        actions = concatenate(self.action_space, [action], empty)
        observations, rewards, terminated, truncated, infos = self.vector.step(actions)
        observation, info = self._unbatch(observations, infos)
        self._awaits_next_life = self._autoresets_lives and terminated[0] and info.get("lives", 0) > 0
        if self._same_step and (terminated[0] or truncated[0]):
            self._pending_start = observation, info
            try:
                final = final_observation(self.observation_space, infos, env=0, terminated=terminated[0])
            except ValueError as error:
                raise InputError(f"{type(self.vector.unwrapped).__name__}: {error}") from None
            observation = observation if final is None else final
            info = final_info_of(infos, env=0, env_count=1)
        return observation, float(rewards[0]), bool(terminated[0]), bool(truncated[0]), info

    def _unbatch(self, observations: Any, infos: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        observation = observation_of(self.observation_space, observations, env=0)
        info = info_of(infos, env=0, env_count=1)
        if self._mask_method:
            info = {self._mask_key: self._mask_method()[0], **info}
        return observation, info

    def render(self) -> Any:
        frames = self.vector.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        self.vector.close()
