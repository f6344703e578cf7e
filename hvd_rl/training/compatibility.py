"""Whether this job may train in this run folder, and with these ranks."""

import contextlib
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.comparing import (
    CHANGEABLE,
    SHAPING,
    changed_values,
    differences,
    experiment_settings,
    job_settings,
)
from hvd_rl.config.origin import before_keys_existed
from hvd_rl.config.settings import Config
from hvd_rl.datasets.dataset import Dataset
from hvd_rl.datasets.opening import open_with
from hvd_rl.errors import InputError
from hvd_rl.runs import run_files
from hvd_rl.runs.checkpoints.manifests import Manifest, committed_numbers
from hvd_rl.runs.code import FOLDER, changed_keys, named_code
from hvd_rl.runs.migrations import has_fingerprint
from hvd_rl.runs.policy_file import PolicyFile, policy_path, read_policy
from hvd_rl.training.schedule import Schedule

_OWN_FILES = (
    "config.yaml",
    "summary.json",
    "metrics.jsonl",
    "checkpoints",
    "policy.npz",
    "changes.jsonl",
    "tracking.json",
    "best_policy.npz",
    "STOP",
)


def require_agreement(coordinator: Coordinator, facts: dict[str, Any]) -> None:
    first, *others = coordinator.ranks.gather(facts)
    for rank, other in enumerate(others, 1):
        if lines := differences(first, other, ("on rank 0", f"on rank {rank}")):
            coordinator.fail(InputError(f"The ranks were not given the same experiment:{lines}"))


def with_added_keys(stored: dict[str, Any]) -> dict[str, Any]:
    """A key that was added after the run was written had its default there."""
    return experiment_settings(Config()) | before_keys_existed(stored) | stored


def require_same_settings(
    run: Path, stored: dict[str, Any], now: dict[str, Any], allow_changes: bool | None = None
) -> None:
    """`allow_changes` is None where there is no such choice."""
    there = with_added_keys(stored)
    changed = changed_values(there, now)
    fixed = [key for key in changed if not key.startswith(CHANGEABLE)]
    if not (fixed if allow_changes else changed):
        return
    cure = "Resume it with the settings that it has, or choose another --run folder"
    if allow_changes is not None and not fixed:
        cure = "To go on with the new values, add --allow-changes (in Python, allow_changes=True). "
        cure += "Otherwise choose another --run folder"
    elif allow_changes is not None and policy_path(run).exists():
        cure = f"--allow-changes does not cover {', '.join(fixed)}. " * allow_changes + cure
        cure += f"; there, {_warm_start(run)} starts from this run's policy"
    raise InputError(
        f"{run}: holds a different experiment:{differences(there, now, ('there', 'now'))}\n{cure}."
    )


def warm_start_warnings(config: Config, start: PolicyFile, resumed: Manifest | None) -> Iterator[str]:
    """Weights mean the same only in the same network."""
    run, place = Path(config.agent.initial_weights or ""), config.place("agent.initial_weights")
    if resumed:
        with contextlib.suppress(InputError):
            if resumed.initial_weights_sha256 not in (None, read_policy(_starting_file(config)).digest):
                yield f"{place} has no effect: the run resumes, and began from other weights than {run} holds now."
        return
    for key in set(changed_keys(start.code, named_code(config))) & {"agent.name", "agent.network"}:
        yield f"{place}: the code of {key} is not the one that {run} was trained with, so the policy may differ."
    with contextlib.suppress(InputError):
        keys = [*SHAPING, *["agent.value_min", "agent.value_max"] * (config.agent.head == "categorical")]
        both = map(job_settings, (run_files.read_config(run), config))
        there, now = (
            {
                key: value
                for key, value in settings.items()
                if key in keys or key.startswith("agent.network_kwargs")
            }
            for settings in both
        )
        if lines := differences(there, now, ("there", "now")):
            yield f"{place}: {run} had another network, so its weights may mean something else here:{lines}"


def _starting_file(config: Config) -> Path:
    return policy_path(Path(config.agent.initial_weights or ""), best=config.agent.initial_policy == "best")


def finished_summary(run: Path, config: Config, allow_changes: bool | None = None) -> dict[str, Any] | None:
    """The summary of a run that needs no more training. Refuses a folder that holds something else."""
    summary, resumable = run_files.read_summary(run), bool(committed_numbers(run / "checkpoints"))
    if not run_files.is_run(run) and not resumable:
        if taken := [name for name in _OWN_FILES if os.path.lexists(run / name)]:
            raise InputError(f"{run}: is not a run folder, and training would overwrite its {taken[0]}.")
        return None
    if summary and _has_its_return(run, config, summary):
        _require_same_sources(run, config, summary)
        return summary
    if not summary or summary["status"] != "finished":
        # If there is a checkpoint, its own settings are compared when it is read.
        if not resumable and policy_path(run).exists():
            raise InputError(
                f"{run}: holds a trained policy, and no checkpoint to resume from. Choose another --run folder; "
                f"{_warm_start(run)} starts from this policy."
            )
        if not resumable and policy_path(run, best=True).exists():
            require_same_settings(
                run, experiment_settings(run_files.read_config(run)), experiment_settings(config)
            )
        return None
    there, now = map(experiment_settings, (run_files.read_config(run), config))
    require_same_settings(run, there, now, allow_changes)
    done, wanted = summary["env_steps" if config.online else "updates"], Schedule(config).length
    require_length(run, config, done)
    if wanted > done and not resumable:
        raise InputError(f"{run}: is finished, and has no checkpoint left to continue from.")
    if wanted == done and changed_values(there, now):
        key = "train.env_steps" if config.online else "train.updates"
        raise InputError(
            f"{run}: is finished, so new values would change nothing. Raise {key} above {done:,}."
        )
    if wanted == done:
        _require_same_sources(run, config, summary)
    return summary if wanted == done else None


def _has_its_return(run: Path, config: Config, summary: dict[str, Any]) -> bool:
    goal = config.train.stop_at_return
    if goal is None or not run_files.reached_its_return(summary) or summary["eval_return"] < goal:
        return False
    return not changed_values(*map(experiment_settings, (run_files.read_config(run), config)))


def _require_same_sources(run: Path, config: Config, summary: dict[str, Any]) -> None:
    """A result is only good for the code, the data and the initial weights that made it."""
    for key in changed_keys(summary.get("code", {}), named_code(config)):
        raise InputError(
            f"{config.place(key)}: {run} is finished, but was trained with another version of {config.value(key)}. "
            f"Choose another --run folder. The earlier code is in {run / FOLDER / summary['code'][key]}."
        )
    start, stored = config.agent.initial_weights, summary.get("initial_weights_sha256")
    if (
        start
        and stored
        and _starting_file(config).exists()
        and read_policy(_starting_file(config)).digest != stored
    ):
        raise InputError(
            f"{config.place('agent.initial_weights')}: {run} is finished, but started from other weights than "
            f"{start} holds now. Choose another --run folder."
        )
    encoding = read_policy(policy_path(run)).task if policy_path(run).exists() else None
    data = open_with(config.dataset.paths, config.dataset, task=encoding) if config.dataset.paths else None
    require_same_data(run, config, data, summary.get("dataset_fingerprint"))


def require_same_data(run: Path, config: Config, dataset: Dataset | None, stored: str | None) -> None:
    if not (has_fingerprint(dataset, stored) if dataset else stored is None):
        raise InputError(
            f"{config.place('dataset.path')}: is not the data that {run} was trained on. Choose another --run "
            f"folder; {_warm_start(run)} goes on from this run's policy."
        )


def _warm_start(run: Path) -> str:
    return shlex.quote(f"agent.initial_weights={run}")


def require_length(run: Path, config: Config, done: int) -> None:
    if Schedule(config).length < done:
        key = "train.env_steps" if config.online else "train.updates"
        raise InputError(
            f"{config.place(key)}: {run} has already reached {done:,}. Raise the length to continue it, or "
            "choose another --run folder."
        )
