"""The encoding of a file that a person saved: UTF-8, UTF-16, UTF-32 or Windows-1252."""

import math

from charset_normalizer import from_bytes

_NARROW = ["utf_8", "cp1252"]
_WIDE = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]


def encoding_of(data: bytes | bytearray) -> str:
    """The caller decodes, so that its error can name the line at which the text is damaged."""
    # Nearly any bytes are valid UTF-16, and in a table of numbers no language tells that reading apart.
    candidates = _WIDE if data.count(0, 0, 4096) > 1 else _NARROW
    matches = from_bytes(data, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False)
    names = [match.encoding for match in matches] or [candidates[-1]]
    return "utf_8" if "utf_8" in names else names[0]
