"""Whether this job may train in this run folder, and with these ranks."""

from pathlib import Path
from typing import Any

from hvd_rl.checkpoints.manifests import committed_numbers
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.comparing import differences, experiment_settings
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.runs import run_files
from hvd_rl.training.schedule import Schedule

_OWN_FILES = ("config.yaml", "summary.json", "metrics.jsonl", "checkpoints", "policy.npz", "best_policy.npz")


def require_agreement(coordinator: Coordinator, facts: dict[str, Any]) -> None:
    first, *others = coordinator.ranks.gather(facts)
    for rank, other in enumerate(others, 1):
        if lines := differences(first, other, ("on rank 0", f"on rank {rank}")):
            coordinator.fail(InputError(f"The ranks were not given the same experiment:{lines}"))


def require_same_settings(run: Path, stored: dict[str, Any], now: dict[str, Any]) -> None:
    # A key that was added after the run was written had its default there.
    defaults = {key: value for key, value in experiment_settings(Config()).items() if key not in stored}
    if lines := differences(stored | defaults, now, ("there", "now")):
        raise InputError(
            f"{run}: holds a different experiment:{lines}\n"
            "Resume it with the settings that it has, or choose another --run folder."
        )


def finished_summary(run: Path, config: Config) -> dict[str, Any] | None:
    """The summary of a run that needs no more training. Refuses a folder that holds something else."""
    summary, resumable = run_files.read_summary(run), bool(committed_numbers(run / "checkpoints"))
    if not run_files.is_run(run) and not resumable:
        if taken := [name for name in _OWN_FILES if (run / name).exists()]:
            raise InputError(f"{run}: is not a run folder, and training would overwrite its {taken[0]}.")
        return None
    if not summary or summary["status"] != "finished":
        return None  # if there is a checkpoint, its own settings are compared when it is read
    stored = run_files.read_config(run)
    require_same_settings(run, experiment_settings(stored), experiment_settings(config))
    done, wanted = summary["env_steps" if config.online else "updates"], Schedule(config).length
    require_length(run, config, done)
    if wanted > done and not resumable:
        raise InputError(f"{run}: is finished, and has no checkpoint left to continue from.")
    return summary if wanted == done else None


def require_length(run: Path, config: Config, done: int) -> None:
    if Schedule(config).length < done:
        key = "train.env_steps" if config.online else "train.updates"
        raise InputError(
            f"{config.place(key)}: {run} has already reached {done:,}. Raise the length to continue it, or "
            "choose another --run folder."
        )
