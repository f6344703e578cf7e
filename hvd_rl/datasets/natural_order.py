"""Orders names that have numbers in them."""

import re


def natural_key(name: object) -> tuple[list[str | int], str]:
    """Returns a key that sorts shard 2 before shard 10, the same way on every host."""
    pieces = re.split(r"([0-9]{1,30})", str(name))  # text and digits alternate
    parsed = [int(piece) if position % 2 else piece for position, piece in enumerate(pieces)]
    return parsed, str(name)
