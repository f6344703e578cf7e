"""One Atari game on ale-py's native vector env, which skips, pools and shrinks frames in C++."""

from typing import Any

import gymnasium as gym
import numpy as np

from hvd_rl.errors import InputError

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


class AtariGame(gym.Env):
    """Each game has a vector env to itself, so that it can be reset, seeded or left idle on its own."""

    def __init__(self, spec: gym.envs.registration.EnvSpec, kwargs: dict[str, Any], *, limited: bool) -> None:
        from ale_py.vector_env import AtariVectorEnv

        if fixed := sorted(_FIXED.keys() & kwargs.keys()):
            raise InputError(
                f"env.kwargs.{fixed[0]}: cannot be set. Use env.frame_stack for stacks and "
                "agent.reward_clip for clipping; an episode is always a whole game."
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
