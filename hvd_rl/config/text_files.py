"""Detects the encoding of a text file that a person saved: UTF-8, UTF-16, UTF-32 or Windows-1252."""

import math

from charset_normalizer import from_bytes

# Where none of a list's encodings fits, its last is assumed.
_NARROW_ENCODINGS = ["utf_8", "cp1252"]
_WIDE_ENCODINGS = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_SNIFFED_BYTES = 4096


def encoding_of(data: bytes | bytearray) -> str:
    """Returns the name of the likeliest encoding, even if the text is damaged.

    The caller decodes the text itself, so that its error can name the damaged line.
    """
    # Nearly any bytes are valid UTF-16, and a table of numbers has no language by which to rule that reading out.
    # So the wide encodings are considered only for text with the zero bytes that they give to ASCII characters.
    has_zero_bytes = data[:_SNIFFED_BYTES].count(0) > 1
    candidates = _WIDE_ENCODINGS if has_zero_bytes else _NARROW_ENCODINGS
    matches = from_bytes(data, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False)
    encodings = [match.encoding for match in matches]
    if not encodings:
        return candidates[-1]
    return "utf_8" if "utf_8" in encodings else encodings[0]
