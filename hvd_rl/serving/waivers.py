"""What the user vouches for, where serving would otherwise refuse an input rather than guess."""

import shlex
from collections.abc import Sequence
from typing import NamedTuple


class Waivers(NamedTuple):
    """The arguments of `load_policy`, and the flags of `predict` and `export`, that have these names."""

    accept: tuple[str, ...] = ()  # features that are served even if they are missing, or unlike the log's
    mask_optional: bool = False  # a row that does not say which actions it allows, allows all

    @classmethod
    def of(cls, accept: str | Sequence[str], mask_optional: bool) -> "Waivers":
        return cls((accept,) if isinstance(accept, str) else tuple(accept), mask_optional)


NO_WAIVERS = Waivers()
MASK_OPTIONAL = "pass --mask-optional (in Python, mask_optional=True to load_policy or predict)"


def accepting(feature: str) -> str:
    """Returns the end of a sentence that says how to accept a feature."""
    return f"pass --accept {shlex.quote(feature)} (in Python, accept=[{feature!r}] to load_policy or predict)"
