"""An observation whose variation float32 would lose is refused, and ordinary float64 ones are not."""

import numpy as np
import pytest

import hvd_rl
from hvd_rl.envs.from_config import env_recipe
from tests.actors.stepping import rows_of, stepper_of
from tests.actors.test_magnitudes import Script


def in_a_float32_space(readings):
    env = Script(readings=readings)
    env.reset = lambda **_: (np.array([0, readings[0]]), {})
    env.step = lambda _: (np.array([0, next(env.readings)]), 1, False, False, {})
    return env


@pytest.mark.parametrize("readings", [(5_412_344.8, 5_412_345.2), (-48.123451, -48.123459)])
def test_a_position_that_float32_cannot_resolve_is_refused(readings):
    stepper = stepper_of(in_a_float32_space(readings), checks_precision=True)
    stepper.has_started = True
    with pytest.raises(hvd_rl.InputError, match=r"observation\[1\] varies by only .* dtype=np.float64"):
        rows_of(stepper, 300)


@pytest.mark.parametrize(
    "readings", [(101_325.0, 101_330.0), (300.0,), (300.0, 300 + 1e-10), (1.0, 1 - 1e-8)]
)
def test_real_units_constants_and_rounding_errors_are_taken(readings):
    stepper = stepper_of(in_a_float32_space(readings), checks_precision=True)
    rows_of(stepper, 300)
    assert stepper.objections == []


def test_only_a_run_that_fits_its_units_is_checked():
    assert env_recipe(hvd_rl.load_config("ppo", ["env.id=CartPole-v1"])).checks_precision
    assert not env_recipe(hvd_rl.load_config("cartpole")).checks_precision
