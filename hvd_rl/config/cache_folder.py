"""Where hvd_rl keeps what it can make again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Returns the user's folder for files that hvd_rl can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hvd_rl"
