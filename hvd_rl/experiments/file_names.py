"""Turns the user's texts into names for a sweep's folders and a report's figures."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence

_MAX_NAME_LENGTH = 48


def file_names(texts: Sequence[str]) -> list[str]:
    """Returns a short name for each text, safe in a shell and on any file system.

    Different texts never share a name, even where case is ignored: those that would are given a digest.
    """
    names = [re.sub(r"[^A-Za-z0-9.+-]+", "_", text)[-_MAX_NAME_LENGTH:].strip("_.") for text in texts]
    uses = Counter(name.lower() for name in names)
    return [
        name if name and uses[name.lower()] == 1 else f"{name}_{short_digest(text)}"
        for name, text in zip(names, texts, strict=True)
    ]


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]
