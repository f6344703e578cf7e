"""Atari games on ale-py's native vector env, which skips, pools and shrinks frames in C++."""

import inspect
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from hvd_rl.envs.vectors import OneOfVector, is_from
from hvd_rl.envs.wrappers import layers
from hvd_rl.errors import InputError, suggestion
from hvd_rl.specs.spaces import Field

FRAME_STACK = 4
# The protocol of Machado et al. (2018), stated in full because ale-py's defaults differ and have changed.
_PROTOCOL = {
    "frameskip": 4,
    "maxpool": True,
    "grayscale": True,
    "img_height": 84,
    "img_width": 84,
    "noop_max": 0,
    "use_fire_reset": False,
    "full_action_space": False,
}
_MAX_FRAMES = 108_000
# Frames are stacked by the store, rewards are clipped by the learner, and scores are for whole games.
_FIXED = {"stack_num": 1, "reward_clipping": False, "episodic_life": False, "num_threads": 1}
# These would end an episode with a life, or replace its last frame with the next one's first.
_IGNORED = ("life_loss_info", "autoreset_mode")


class AtariGames(gym.vector.VectorWrapper):
    """An actor's games. One call for all of them takes a fifth less time than a call for each."""

    passes_reset_mask = True

    def __init__(
        self, spec: gym.envs.registration.EnvSpec, count: int, kwargs: dict[str, Any], *, limited: bool
    ) -> None:
        from ale_py.vector_env import AtariVectorEnv

        if fixed := sorted(_FIXED.keys() & kwargs.keys()):
            raise InputError(
                f"env.kwargs.{fixed[0]}: cannot be set. Use env.frame_stack for stacks and "
                "agent.reward_clip for clipping; an episode is always a whole game."
            )
        known = ["keep_rows", *list(inspect.signature(AtariVectorEnv).parameters)[2:]]
        if unknown := sorted(kwargs.keys() - set(known)):
            raise InputError(
                f"env.kwargs.{unknown[0]}: is no option of ale-py's AtariVectorEnv, which plays {spec.id}."
                f"{suggestion(unknown[0], set(known) - {*_FIXED, *_IGNORED})} For mode, difficulty or obs_type, "
                f'write an env.factory that calls gymnasium.make("ale_py:{spec.id}", ...), and set env.frame_stack=4.'
            )
        self.warnings = [
            f"env.kwargs.{name} is ignored: an Atari episode is always a whole game, with its last frame."
            for name in _IGNORED
            if kwargs.get(name)
        ]
        kwargs = {name: value for name, value in kwargs.items() if name not in _IGNORED}
        if not isinstance(spec.kwargs.get("frameskip", 4), int) and "frameskip" not in kwargs:
            self.warnings.append(
                f"{spec.id} skips a random number of frames elsewhere, and always 4 here. Current results are "
                f"for ALE/{spec.name}-v5."
            )
        of_id = {
            "repeat_action_probability": spec.kwargs["repeat_action_probability"],
            "max_num_frames_per_episode": _MAX_FRAMES if limited else 2**31 - 1,
        }
        options: dict[str, Any] = _PROTOCOL | of_id | kwargs | _FIXED
        rows = options.pop("keep_rows", None)
        super().__init__(AtariVectorEnv(spec.kwargs["game"], count, **options))
        stack: Any = self.env.single_observation_space.shape
        height, *rest = stack[1:]
        self._rows = _kept_rows(rows, height)
        shape = (self._rows.stop - self._rows.start, *rest)
        self.single_observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, count)
        # Seeding loads the ROM again, which takes as long as 300 steps. A new game without chance has no use for it.
        self._needs_seed = bool(options["repeat_action_probability"] or options["noop_max"])

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        frames, info = self.env.reset(seed=seed if self._needs_seed else None, options=options)
        self._needs_seed = True
        return frames[:, 0, self._rows], info

    def step(self, actions: Any) -> Any:
        frames, *rest = self.env.step(actions)
        return frames[:, 0, self._rows], *rest


class AtariGame(OneOfVector):
    """A game with a vector env to itself, so that it can be reset, seeded or left idle on its own."""

    def render(self) -> None:
        return None


def atari_games(env: Any) -> AtariGames | None:
    return next((layer for layer in layers(env) if isinstance(layer, AtariGames)), None)


def atari_warnings(env: Any, fields: tuple[Field, ...], *, frame_stack_given: bool) -> Iterator[str]:
    if games := atari_games(env):
        yield from games.warnings
    elif not frame_stack_given and is_from("ale_py", env):
        planes = [np.prod(field.shape) // np.prod(field.image_sides) for field in fields if field.image_sides]
        if planes in ([1], [3]):
            yield (
                "The factory's Atari game gives single frames, so the policy sees no motion. Set "
                f"env.frame_stack={FRAME_STACK}, which is the default only with env.id, or 1 to keep it so."
            )


def _kept_rows(rows: Any, height: int) -> slice:
    match rows:
        case None:
            return slice(0, height)
        case [int(first), int(stop)] if 0 <= first < stop <= height:
            return slice(first, stop)
    raise InputError(
        f"env.kwargs.keep_rows: {rows} should be [first, stop] within the frame's {height} rows, "
        f"such as [0, {height}]."
    )
