import numpy as np
import pytest

from hvd_rl.serving.exploration import explored
from hvd_rl.specs.spaces import ActionSpec


def test_random_actions_are_legal_and_have_their_probabilities():
    spec = ActionSpec(3, labels=("call", "mail", "none"))
    mask = np.tile([False, True, True], (4000, 1))
    actions, chances = explored(np.full(4000, "mail"), mask, spec, 0.2, np.random.default_rng(0))
    assert dict(zip(actions.tolist(), chances.tolist(), strict=True)) == {"mail": 0.9, "none": 0.1}
    assert np.mean(actions == "none") == pytest.approx(0.1, abs=0.015)


def test_a_quantity_stays_in_its_bounds_and_its_density_adds_up():
    spec = ActionSpec(1, low=(0,), high=(10,))
    actions, densities = explored(np.full(20_000, 10.0), None, spec, 0.2, np.random.default_rng(0))
    # This is half of a Gaussian whose deviation is 2.
    assert actions.max() <= 10
    assert actions.mean() == pytest.approx(10 - 2 * (2 / np.pi) ** 0.5, abs=0.03)
    assert np.mean((actions > 8) / densities) == pytest.approx(2, rel=0.02)
