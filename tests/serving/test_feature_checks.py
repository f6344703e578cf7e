"""Another unit is refused, and drift or an unusual customer is served, for features of many shapes."""

import numpy as np
import pytest

from hvd_rl.config.reading import ColumnSettings
from hvd_rl.datasets.tables.features import spec_of
from hvd_rl.serving.feature_checks import FeatureChecks
from hvd_rl.serving.feature_ranges import _joined, _range_of, ranges_from_moments
from hvd_rl.serving.table_inputs import TableReader
from hvd_rl.specs.spaces import ActionSpec, Feature, TaskSpec

DRAWS = {
    "balance": lambda generator, rows: generator.uniform(0, 1000, rows).round(),
    "celsius": lambda generator, rows: generator.normal(20, 2, rows),
    "kilograms": lambda generator, rows: generator.normal(75, 12, rows),
    "income": lambda generator, rows: generator.uniform(20_000, 100_000, rows),
    "long tail": lambda generator, rows: generator.lognormal(3, 1.5, rows),
    "mostly zero": lambda generator, rows: generator.exponential(50, rows) * (generator.random(rows) < 0.2),
    "rare flag": lambda generator, rows: generator.random(rows) < 0.003,
    "percent": lambda generator, rows: generator.uniform(0, 100, rows),
    "speed": lambda generator, rows: generator.normal(0, 3, rows),
    "year": lambda generator, rows: generator.integers(2021, 2024, rows),
    "constant": lambda generator, rows: np.zeros(rows),
}
FEATURES = [Feature("x")]


def drawn(shape, rows, seed=1):
    return DRAWS[shape](np.random.default_rng(seed), rows).astype(np.float32)


def checks_of(shape):
    return FeatureChecks(FEATURES, {"x": _range_of(drawn(shape, 2000, seed=0))})


def is_served(checks, values):
    return checks.first_fault(np.float32(values)[:, None]) is None


@pytest.mark.parametrize("shape", DRAWS)
def test_rows_like_the_logs_are_served_in_batches_of_any_size(shape):
    checks = checks_of(shape)
    log = drawn(shape, 2000, seed=0)
    batches = [log, [log.min()], [log.max()], log[:0]]
    batches += [drawn(shape, rows, seed) for rows in (1, 2, 5, 8, 200) for seed in range(1, 30)]
    assert all(is_served(checks, batch) for batch in batches)


@pytest.mark.parametrize(
    ("shape", "values"),
    [
        ("balance", drawn("balance", 200) * 1.5),
        ("balance", drawn("balance", 200) + 300),
        ("balance", [2500]),
        ("balance", [-200]),
        ("balance", [*drawn("balance", 3), 1e6]),
        ("balance", drawn("balance", 200) / 10),  # the poorest customers
        ("balance", [1] * 50),
        ("celsius", drawn("celsius", 200) + 5),
        ("long tail", np.sort(drawn("long tail", 2000, seed=0))[-20:]),
        ("speed", drawn("speed", 200) / 1000),
        ("year", [2025] * 200),
        ("constant", [1] * 200),
    ],
)
def test_drift_a_segment_and_one_unusual_customer_are_served(shape, values):
    assert is_served(checks_of(shape), values)


@pytest.mark.parametrize(
    ("shape", "values"),
    [
        ("balance", [10_000]),
        ("balance", drawn("balance", 3) * 100),
        ("balance", drawn("balance", 200) * 3.6),
        ("balance", drawn("balance", 200) / 100),
        ("balance", [*drawn("balance", 180), *drawn("balance", 20) * 100]),
        ("celsius", [68]),
        ("kilograms", drawn("kilograms", 200) * 2.2),
        ("kilograms", [*drawn("kilograms", 190), *[-999] * 10]),
        ("income", [55]),
        ("long tail", drawn("long tail", 200) * 100),
        ("long tail", drawn("long tail", 200) / 1000),
        ("mostly zero", drawn("mostly zero", 200) * 100),
        ("mostly zero", drawn("mostly zero", 200) / 60),
        ("percent", drawn("percent", 8) / 100),
        ("speed", drawn("speed", 200) * 57.3),
        ("year", [24]),
    ],
)
def test_another_unit_is_refused_unless_the_feature_is_accepted(shape, values):
    checks = checks_of(shape)
    assert not is_served(checks, values)
    assert is_served(FeatureChecks(FEATURES, checks.ranges, accept=["X"]), values)


def test_the_ranges_of_shards_join_to_the_logs():
    shards = [np.float32([0, 0]), np.float32([-4, 1, 2]), np.float32([3, 6, 9])]
    assert _joined(list(map(_range_of, shards))) == (-4, 9, 1, 2, 4)


@pytest.mark.parametrize(("shape", "served", "refused"), [("balance", 1500, 10_000), ("rare flag", 1, 100)])
def test_a_policy_that_keeps_only_moments_still_tells_another_unit(shape, served, refused):
    log = drawn(shape, 2000)[:, None]
    checks = FeatureChecks(FEATURES, ranges_from_moments(FEATURES, log.mean(0), log.std(0)))
    assert (is_served(checks, [served]), is_served(checks, [refused])) == (True, False)


def test_a_flag_that_is_written_as_minus_one_is_refused():
    checks = FeatureChecks(FEATURES, {"x": _range_of(np.float32([0, 1, 1, 0]))})
    assert is_served(checks, [0, 0, 1, 0, 2])
    assert not is_served(checks, [0, 0, -1, 0, -1])


def test_codes_without_their_zeros_and_flags_as_letters_are_the_logs_values():
    features = [Feature("store", ("007", "012", "A15")), Feature("member")]
    reader = TableReader(
        TaskSpec(spec_of(features), ActionSpec(2)), ColumnSettings(), FeatureChecks(features, {})
    )
    inputs = reader.of_frame({"store": [12, 7], "member": ["Y", "N"]}, pytest.fail, masks=False)
    assert inputs.observations.tolist() == [[0, 1, 0, 1], [1, 0, 0, 0]]
