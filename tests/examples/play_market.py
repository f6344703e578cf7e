"""Plays given actions on held-out prices, in the simulators' virtualenv: JSON cases in, JSON steps out."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2] / "scripts/examples/trading"))
from market import Market


def play(closes, actions, seed=0, **kwargs):
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        np.save(file.name, np.array(closes, float))
        defaults = {
            "fee": 0.01,
            "window": 2,
            "episode_bars": 3,
            "held_out_fraction": 0.5,
            "period": "held_out",
        }
        env = Market(prices=file.name, **defaults | kwargs)
    first, _ = env.reset(seed=seed)
    observations, rewards, terminated, truncated, infos = zip(*map(env.step, actions), strict=True)
    return {
        "observations": np.array([first, *observations]).tolist(),
        "rewards": rewards,
        "terminated": terminated,
        "truncated": truncated,
        "info": infos[-1],
    }


print(json.dumps([play(**case) for case in json.load(sys.stdin)]))
