"""Logs in which no action matters, so that every policy's true lift is exactly 0."""

import numpy as np

from problems.problem import Columns

_FEATURES = 12


def null_log(number: int, part: int, rows: int) -> Columns:
    """Returns one `part` of the log with this number. The parts of a log share no customer.

    Most are single offers, with or without ids and propensities. Every fifth follows customers for ten months, and
    every twentieth has a price for its action.
    """
    generator = np.random.default_rng([number, part])
    features = generator.normal(size=(rows, _FEATURES)).round(3)
    columns = {f"x{index}": column for index, column in enumerate(features.T)}
    columns["reward"] = (20 + 3 * features[:, 0] + 10 * generator.normal(size=rows)).round(2)
    if has_price(number):
        columns["action"] = (5 + features[:, 0] + generator.normal(size=rows)).round(2)
    else:  # The best customers mostly get the gift, which makes it look good.
        chances = np.where(features[:, [0]] > 0, [0.2, 0.2, 0.6], [0.5, 0.3, 0.2])
        taken = np.sum(chances.cumsum(1) < generator.random((rows, 1)), axis=1).clip(max=2)
        columns["action"] = np.array(["none", "coupon", "gift"])[taken]
        if number % 2:
            columns["propensity"] = chances[np.arange(rows), taken]
    customers = np.char.add(f"C{part}-", np.arange(rows).astype(str))
    if number % 5 == 1:
        months = np.arange(rows) % 10
        return columns | {"episode": customers[::10].repeat(10), "step": months, "terminated": months == 9}
    return columns | ({"episode": customers} if number % 3 else {"terminated": np.ones(rows, bool)})


def has_price(number: int) -> bool:
    return number % 20 == 19
