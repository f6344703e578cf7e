import json
import os
from pathlib import Path


def hand_over(result, speaks=None):
    """Rank 0's result, for `run_script`. It goes by file, since the launcher can interleave the ranks' long lines."""
    if speaks is None:
        speaks = os.environ.get("HOROVOD_RANK", "0") == "0"
    if speaks and "RESULT_FILE" in os.environ:
        Path(os.environ["RESULT_FILE"]).write_text(json.dumps(result))
