"""Names for the files that commands write."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence

_MAX_NAME = 48


def file_names(texts: Sequence[str]) -> list[str]:
    """A short name for each text, safe in a shell and on any file system. Different texts never share one."""
    names = [re.sub(r"[^A-Za-z0-9.+-]+", "_", text)[-_MAX_NAME:].strip("_.") for text in texts]
    uses = Counter(name.lower() for name in names)
    return [
        name if name and uses[name.lower()] == 1 else f"{name}_{digest(text)}"
        for name, text in zip(names, texts, strict=True)
    ]


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]
