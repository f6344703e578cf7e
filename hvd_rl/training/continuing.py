"""What a command means in a run folder that it began earlier, perhaps under other presets and defaults."""

import contextlib
from pathlib import Path

from hvd_rl.config.keeping import Stored, with_network_of_run, with_values_of_run
from hvd_rl.config.origin import first_lines
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.runs.checkpoints.manifests import committed_numbers
from hvd_rl.runs.policy_file import policy_path
from hvd_rl.runs.run_files import read_config


def begun_in(run: Path) -> Stored | None:
    """None if nothing has been learned there. What is wrong with the folder is reported later, by all ranks."""
    with contextlib.suppress(InputError, OSError):
        policies = policy_path(run), policy_path(run, best=True)
        if committed_numbers(run / "checkpoints") or any(map(Path.exists, policies)):
            return Stored(read_config(run).model_dump(), first_lines(run / "config.yaml")[1])
    return None


def as_it_began(config: Config, run: Stored | None) -> Config:
    if run:
        return with_values_of_run(config, run)
    start = begun_in(Path(config.agent.initial_weights)) if config.agent.initial_weights else None
    return with_network_of_run(config, start) if start else config
