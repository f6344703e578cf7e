"""How the names of columns are compared."""

import re
import unicodedata

_WORD_SEPARATORS = re.compile(r"[\s_\u200b\ufeff]+|(?<=[^\W\d])-(?=[^\W\d])")


def name_key(name: str) -> str:
    """Returns what all spellings of a name share: `Next Price`, `nextPrice` and `next_price` have one key."""
    return _WORD_SEPARATORS.sub("", unicodedata.normalize("NFKC", name)).casefold()


def list_name(name: str) -> str:
    """Returns the name of the list that a column is an element of: `allowed` for `allowed[2]`."""
    return re.sub(r"\[\d+\]$", "", name)
