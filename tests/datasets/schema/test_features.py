"""Features that float32 would flatten, and codes that look like numbers."""

import numpy as np
import pytest

from hvd_rl import InputError, open_dataset
from tests.datasets.schema.played import advised, features_of, transitions_in, transitions_of


@pytest.mark.parametrize(
    ("offset", "scale", "digits"), [(5_412_345, 0.03, 6), (52.52, 4e-6, 6), (10**10, 100, 0)]
)
def test_variation_that_float32_loses_is_refused(save, steps, offset, scale, digits):
    x = (offset + scale * (steps.x - steps.x.mean())).round(digits)
    log = save(steps.drop(columns="next_x").assign(x=x if digits else x.astype(np.int64)))
    if not digits and log.suffix != ".csv":  # An array of whole numbers keeps its type.
        assert next(iter(open_dataset(log).transitions())).observation[0] == x[0]
        return
    with pytest.raises(InputError, match=rf"Subtract {offset}0* from it"):
        open_dataset(log)
    assert transitions_in(log, strict=False)


def test_a_lost_column_may_be_ignored(steps):
    log = steps.assign(northing=5_412_345 + np.random.default_rng(0).uniform(-0.2, 0.2, 99)[steps.episode])
    assert transitions_in(log, **advised(log, "dataset.columns.ignore=[northing]")) == transitions_of(steps)


def test_rounding_errors_around_a_few_levels_are_no_variation(steps):
    noise = np.random.default_rng(0).normal(0, 1e-13, 99)[steps.episode]
    assert "level" in features_of(steps.assign(level=20 + 10 * (steps.episode % 3) + noise))


def test_leading_zeros_and_letters_show_codes(steps):
    codes = np.array(["0012", "0450", "A310"])[steps.episode % 3]
    features = open_dataset(steps.assign(store=codes)).observation_spec.features
    assert features[-1].categories == ("0012", "0450", "A310")
    with pytest.raises(InputError, match="not a number"):
        open_dataset(steps.assign(store=np.where(steps.index == 5, "O012", "0012")))


def test_a_postgresql_array_is_a_vector(tmp_path):
    (tmp_path / "log.csv").write_text('zones,action,reward,done\n"{0.5,-2}",0,1,t\n"{1e-3,4}",1,2,t\n')
    observations = [step.observation for step in open_dataset(tmp_path / "log.csv").transitions()]
    assert np.allclose(observations, [[0.5, -2], [0.001, 4]])
