"""A small game whose transitions are known, for tests that log it in other tools' conventions."""

import re

import numpy as np
import pandas as pd
import pytest

from hvd_rl import InputError, open_dataset
from hvd_rl.datasets.command_line import split_words

LIMIT = 12


def played(episodes=40, hazard=0.08, seed=0):
    """Returns a row for each step of a drifting walk, which ends by chance or meets a time limit."""
    generator = np.random.default_rng(seed)
    rows = []
    for episode in range(episodes):
        x = round(generator.normal(), 3)
        for step in range(LIMIT):
            action = int(generator.integers(3))
            after = round(x + 0.2 * action + 0.1 * generator.normal(), 3)
            reward = round(action + 3 + generator.normal(), 3)
            terminated = bool(generator.random() < hazard)
            truncated = step == LIMIT - 1 and not terminated
            rows.append((episode, step, x, action, reward, after, terminated, truncated))
            x = after
            if terminated:
                break
    names = ["episode", "step", "x", "action", "reward", "next_x", "terminated", "truncated"]
    return pd.DataFrame(rows, columns=names)


def transitions_of(steps):
    """Returns what a reader should give for these rows, in any order."""
    rows = steps[["x", "action", "reward", "next_x", "terminated"]].itertuples(index=False)
    return sorted(_key(*row) for row in rows)


def transitions_in(log, **options):
    return sorted(
        _key(step.observation[0], step.action, step.reward, step.next_observation[0], step.terminated)
        for step in open_dataset(log, **options).transitions()
    )


def _key(now, action, reward, after, terminated):
    after = 0 if terminated else after
    return round(float(now), 3), action, round(float(reward), 3), round(float(after), 3), bool(terminated)


def advised(log, advice, **options):
    """Requires a refusal that gives this advice, such as `dataset.one_step=true`. Returns the options with it."""
    with pytest.raises(InputError, match=re.escape(advice)):
        list(open_dataset(log, **options).blocks())
    _, given = split_words(advice.split())
    columns = options.get("columns", {}) | given.get("columns", {})
    return options | given | {"columns": columns}


def features_of(log, **options):
    return [feature.name for feature in open_dataset(log, **options).observation_spec.features]
