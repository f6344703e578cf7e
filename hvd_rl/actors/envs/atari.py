"""One Atari game on ale-py's native vector env, which skips, pools and shrinks frames in C++."""

import inspect
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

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


class AtariGame(gym.Env):
    """Each game has a vector env to itself, so that it can be reset, seeded or left idle on its own."""

    def __init__(self, spec: gym.envs.registration.EnvSpec, kwargs: dict[str, Any], *, limited: bool) -> None:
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
        self._game: Any = AtariVectorEnv(spec.kwargs["game"], 1, **options)
        self.action_space = self._game.single_action_space
        batch_of_stacks: Any = self._game.observation_space.shape
        height, *rest = batch_of_stacks[2:]
        self._rows = _kept_rows(rows, height)
        self.observation_space = gym.spaces.Box(0, 255, (self._rows.stop - self._rows.start, *rest), np.uint8)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        return self._game.reset(seed=seed)[0][0, 0, self._rows], {}

    def step(self, action: Any) -> Any:
        frames, reward, terminated, truncated, info = self._game.step(np.array([action]))
        info = {name: values[0] for name, values in info.items()}
        return frames[0, 0, self._rows], float(reward[0]), bool(terminated[0]), bool(truncated[0]), info

    def close(self) -> None:
        self._game.close()


def atari_warnings(env: gym.Env, fields: tuple[Field, ...], *, frame_stack_given: bool) -> Iterator[str]:
    game = env.unwrapped
    if isinstance(game, AtariGame):
        yield from game.warnings
    elif not frame_stack_given and any(kind.__module__.startswith("ale_py") for kind in type(game).__mro__):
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
