"""The order of names with numbers in them."""

import re


def natural_key(name: object) -> tuple[list[str | int], str]:
    """Sorts shard 2 before shard 10, the same way on every host."""
    pieces = re.split(r"([0-9]{1,30})", str(name))
    return [int(piece) if position % 2 else piece for position, piece in enumerate(pieces)], str(name)
