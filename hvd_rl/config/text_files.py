"""Detects the encoding of a text file that a person saved: Unicode, or one of Windows' code pages."""

import codecs
import re
from itertools import islice

WESTERN = "cp1252"
_CODE_PAGES = [*(f"cp{number}" for number in (*range(1250, 1258), 874, 932, 949, 950)), "gb18030"]
_WIDE_ENCODINGS = ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
_SAMPLE_BYTES = 4096
_SAMPLE_LINES = 2000
# A few labels are little to go by. So the commonest code page has a head start, and a winner needs a clear lead.
_WESTERN_WEIGHT = 1.5
_CLEAR_LEAD = 1.4
_LEAST_CONFIDENCE = 0.008


def encoding_of(data: bytes | bytearray) -> str:
    """Returns the likeliest encoding, even if the text is damaged or others are as likely."""
    return plausible_encodings(data)[0]


def plausible_encodings(data: bytes | bytearray) -> list[str]:
    """Returns an encoding for each reading of the text that cannot be ruled out, the likeliest first.

    The caller decodes the text itself, so that its error can name a damaged line.
    """
    # Nearly any bytes are valid UTF-16, so it is considered only with the zero bytes that it gives to ASCII.
    is_wide = data[:_SAMPLE_BYTES].count(0) > 1
    sample = bytes(data[:_SAMPLE_BYTES]) if is_wide else _text_beyond_ascii(data)
    if not is_wide and _is_mostly_utf_8(sample):
        return ["utf-8"]

    from chardet import detect_all  # takes a tenth of a second, which UTF-8 is spared

    candidates = _WIDE_ENCODINGS if is_wide else _CODE_PAGES
    matches = detect_all(sample, ignore_threshold=True, include_encodings=candidates, no_match_encoding=None)
    western_text = sample.decode(WESTERN, "replace")
    readings: dict[str, tuple[float, str]] = {}  # a score and an encoding, by the text that it gives
    for match in matches:
        # Icelandic's letters stand where Turkish and Baltic code pages have theirs, which are far commoner.
        if match["encoding"] and match["language"] != "is":
            text = sample.decode(match["encoding"], "replace")
            weight = _WESTERN_WEIGHT if text == western_text else 1
            encoding = WESTERN if text == western_text else codecs.lookup(match["encoding"]).name
            readings.setdefault(text, (match["confidence"] * weight, encoding))
    ranked = sorted(readings.values(), reverse=True) or [(0, "utf-8")]
    best_score, best = ranked[0]
    if best_score < _LEAST_CONFIDENCE and best != WESTERN:
        has_only_symbols = not any(letter.isalpha() and not letter.isascii() for letter in western_text)
        return [WESTERN] if has_only_symbols else [best, WESTERN]
    plausible = [encoding for score, encoding in ranked if score * _CLEAR_LEAD >= best_score]
    # chardet's Italian lacks this letter, so it takes `lunedì` for Czech.
    disputed = set(western_text) - set(sample.decode(best, "replace"))
    if disputed == {"ì"} and WESTERN not in plausible:
        plausible.append(WESTERN)
    return plausible


def _text_beyond_ascii(data: bytes | bytearray) -> bytes:
    """Returns the first cells or lines that are not ASCII, since only those tell code pages apart."""
    if data.isascii():
        return b""
    pieces = []
    for match in islice(re.finditer(rb"[\x80-\xff][^\r\n,;\t]*", data), _SAMPLE_LINES):
        before = data[max(0, match.start() - 20) : match.start()]
        pieces.append(bytes(re.split(rb"[\r\n,;\t]", before)[-1] + match[0]))
    return b" ".join([b"", *pieces, b""])


def _is_mostly_utf_8(sample: bytes) -> bool:
    text = sample.decode("utf-8", "replace")
    letters_beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return 3 * text.count("\ufffd") <= letters_beyond_ascii
