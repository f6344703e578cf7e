"""Atari games on ale-py's native vector env, which skips, pools and shrinks frames in C++."""

import inspect
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from hvd_rl.arguments import as_declared
from hvd_rl.envs.objections import Objection
from hvd_rl.envs.vectors import VectorAsSingleEnv, is_from
from hvd_rl.envs.wrappers import layers
from hvd_rl.errors import InputError, suggestion
from hvd_rl.specs.spaces import Field

FRAME_STACK = 4
# The protocol of Machado et al. (2018), stated in full because ale-py's defaults differ and have changed.
_DEFAULT_OPTIONS = {
    "frameskip": 4,
    "maxpool": True,
    "grayscale": True,
    "img_height": 84,
    "img_width": 84,
    "noop_max": 0,
    "use_fire_reset": False,
    "full_action_space": False,
    "episodic_life": False,
}
_MAX_FRAMES = 108_000
_UNLIMITED_FRAMES = 2**31 - 1
# The replay buffer stacks frames, and the learner clips rewards.
_FIXED_OPTIONS = {"stack_num": 1, "reward_clipping": False, "num_threads": 1}
# The first is for `episodic_life` to set. The second would replace an episode's last frame with the next one's first.
_IGNORED_OPTIONS = ("life_loss_info", "autoreset_mode")


class AtariGames(gym.vector.VectorWrapper):
    """An actor's games as one batch, which takes a fifth less time than a call for each game.

    `kwargs` is `env.kwargs`. With `limit_frames`, a game is truncated after the usual 108,000 frames.
    """

    passes_reset_mask = True  # read by `vectors.obeys_reset_mask`

    def __init__(self, spec: EnvSpec, count: int, kwargs: dict[str, Any], *, limit_frames: bool) -> None:
        from ale_py.vector_env import AtariVectorEnv

        kwargs = as_declared(AtariVectorEnv, kwargs)
        _game, _num_envs, *ale_options = inspect.signature(AtariVectorEnv).parameters
        _check_kwargs(spec, kwargs, known={"keep_rows", *ale_options})
        self.objections = [Objection(text) for text in _unmet_options(spec, kwargs)]
        options: dict[str, Any] = {
            **_DEFAULT_OPTIONS,
            "repeat_action_probability": spec.kwargs["repeat_action_probability"],
            "max_num_frames_per_episode": _MAX_FRAMES if limit_frames else _UNLIMITED_FRAMES,
            **{name: value for name, value in kwargs.items() if name not in _IGNORED_OPTIONS},
            **_FIXED_OPTIONS,
        }
        # The name has its usual meaning: the game goes on. ale-py's option of that name would begin a new one.
        self.episodes_are_lives = options["life_loss_info"] = bool(options.pop("episodic_life"))
        keep_rows = options.pop("keep_rows", None)
        super().__init__(AtariVectorEnv(spec.kwargs["game"], count, **options))

        _stack_of_one, height, *width_and_colours = self.env.single_observation_space.shape or ()
        self._kept_rows = _row_slice(keep_rows, height)
        frame_shape = (self._kept_rows.stop - self._kept_rows.start, *width_and_colours)
        self.single_observation_space = gym.spaces.Box(0, 255, frame_shape, np.uint8)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, count)
        # Seeding loads the ROM again, which takes as long as 300 steps. A new game without chance needs no seed.
        self._needs_seed = bool(options["repeat_action_probability"] or options["noop_max"])

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        stacks, info = self.env.reset(seed=seed if self._needs_seed else None, options=options)
        self._needs_seed = True
        return stacks[:, 0, self._kept_rows], info

    def step(self, actions: Any) -> Any:
        stacks, rewards, terminated, truncated, info = self.env.step(actions)
        return stacks[:, 0, self._kept_rows], rewards, terminated, truncated, info


class AtariGame(VectorAsSingleEnv):
    """One game with a vector env to itself, so that it can be reset, seeded or left idle on its own."""

    def may_have_lives(self) -> bool:
        games = find_games(self.vector)
        return games is not None and games.episodes_are_lives

    def render(self) -> None:
        return None


def find_games(env: gym.Env | VectorEnv) -> AtariGames | None:
    """Returns the `AtariGames` beneath the env's wrappers, if there are any."""
    return next((layer for layer in layers(env) if isinstance(layer, AtariGames)), None)


def usual_frame_stack(env: gym.Env | VectorEnv, fields: tuple[Field, ...]) -> int:
    """Returns 4 for an Atari game that an id has made, or that gives single frames, and else 1."""
    return FRAME_STACK if find_games(env) or (_is_single_frame(fields) and _is_atari(env)) else 1


def _is_atari(env: gym.Env | VectorEnv) -> bool:
    innermost = layers(env)[-1]
    if isinstance(innermost, SyncVectorEnv | AsyncVectorEnv):
        return all(innermost.call("has_wrapper_attr", "ale"))
    return is_from("ale_py", innermost) or is_from("envpool.atari", innermost) or hasattr(innermost, "ale")


def _is_single_frame(fields: tuple[Field, ...]) -> bool:
    """Returns whether the observation has exactly one image, with the planes of one grey or one RGB frame."""
    images = [field for field in fields if field.image_sides]
    if len(images) != 1:
        return False
    planes = np.prod(images[0].shape) // np.prod(images[0].image_sides)
    return planes in (1, 3)


def _check_kwargs(spec: EnvSpec, kwargs: dict[str, Any], known: set[str]) -> None:
    if fixed := _FIXED_OPTIONS.keys() & kwargs.keys():
        raise InputError(
            f"env.kwargs.{min(fixed)}: cannot be set. Use env.frame_stack for stacks and "
            "agent.reward_clip for clipping."
        )
    if unknown := kwargs.keys() - known:
        name = min(unknown)
        hint = suggestion(name, known - {*_FIXED_OPTIONS, *_IGNORED_OPTIONS})
        raise InputError(
            f"env.kwargs.{name}: is no option of ale-py's AtariVectorEnv, which plays {spec.id}.{hint} "
            "For mode, difficulty or obs_type, write an env.factory that calls "
            f'gymnasium.make("ale_py:{spec.id}", ...).'
        )


def _unmet_options(spec: EnvSpec, kwargs: dict[str, Any]) -> Iterator[str]:
    """Yields the ways in which the games differ from those that were asked for."""
    if kwargs.get("life_loss_info"):
        yield (
            "env.kwargs.life_loss_info has no effect here. Leave it out; env.kwargs.episodic_life=true ends an "
            "episode with each life."
        )
    id_skips_at_random = not isinstance(spec.kwargs.get("frameskip", 4), int)
    if id_skips_at_random and "frameskip" not in kwargs:
        yield (
            "it skips a random number of frames elsewhere, and only a fixed number is possible here. Set "
            f"env.id=ALE/{spec.name}-v5, which current results are for, or env.kwargs.frameskip=4."
        )


def _row_slice(keep_rows: object, height: int) -> slice:
    """Returns the rows of a frame that `env.kwargs.keep_rows` keeps."""
    match keep_rows:
        case None:
            return slice(0, height)
        case [int(first), int(stop)] if 0 <= first < stop <= height:
            return slice(first, stop)
    raise InputError(
        f"env.kwargs.keep_rows: {keep_rows} should be [first, stop] within the frame's {height} rows, "
        f"such as [0, {height}]."
    )
