"""Tells from the lengths of episodes whether a time limit ended some of them."""

import math
from collections import Counter

_TELLING_LENGTH = 20  # Two episodes that are this long hardly end together by chance.


def apparent_time_limit(lengths: Counter[int]) -> int | None:
    """Returns the greatest length if many more episodes have it than the lengths just below it."""
    longest = max(lengths, default=0)
    if longest < 2:
        return None
    count = lengths[longest]
    window = max(3, longest // 10)
    nearby = [times for length, times in lengths.items() if 0 < longest - length <= window]
    if count == 2 and longest >= _TELLING_LENGTH and lengths.total() <= 4 and not nearby:
        return longest
    most = max(nearby, default=0)
    usual = max(most - 1, min(most, 2 * sum(nearby) / window))  # A lone neighbour says little.
    piled_up = count >= max(2 * usual, usual + 4.5 * math.sqrt(usual)) or count >= 0.75 * lengths.total()
    return longest if count >= 3 and piled_up else None
