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
    usual = max((times for length, times in lengths.items() if 0 < longest - length <= window), default=0)
    if count == 2 and longest >= _TELLING_LENGTH and lengths.total() <= 4 and not usual:
        return longest
    piled_up = count >= max(3, 2 * usual, usual + 4.5 * math.sqrt(usual))
    return longest if piled_up else None
