"""Gathers what `plan_resume` needs to know of this command, and raises its refusals.

A job calls `finished_summary` before it loads anything, and `plan_from_checkpoint` once it has chosen a checkpoint.
"""

from dataclasses import replace
from pathlib import Path

from hvd_rl.config.settings import Config
from hvd_rl.datasets.dataset import Dataset
from hvd_rl.datasets.opening import open_with
from hvd_rl.errors import InputError
from hvd_rl.runs import migrations
from hvd_rl.runs.checkpoints import manifests
from hvd_rl.runs.checkpoints.manifests import Manifest
from hvd_rl.runs.code import digests, named_code
from hvd_rl.runs.policy_file import policy_path, read_policy
from hvd_rl.runs.remote_sync.held_back import once_mirrored
from hvd_rl.runs.resume.inputs import Digests, Inputs
from hvd_rl.runs.resume.plan import (
    Finished,
    NeedsCheckpoint,
    Plan,
    Refusal,
    Request,
    Resume,
    Sources,
    Spaces,
    plan_resume,
)
from hvd_rl.runs.resume.settling import settle_config
from hvd_rl.runs.resume.stored import config_of_begun_run, read_stored_run, stored_checkpoint
from hvd_rl.runs.summary_file import Summary
from hvd_rl.training.schedule import Schedule
from hvd_rl.training.warm_start import starting_digest


def earlier_configs(given: Config, begun: Config | None) -> tuple[Config | None, Config | None]:
    """Returns what `settle_config` takes besides `given`. `begun` is the stored config of the run, if it goes on."""
    source = given.agent.initial_weights
    return begun, config_of_begun_run(Path(source)) if source and not begun else None


def settled_config(given: Config, begun: Config | None) -> Config:
    """Returns the config to run with."""
    return settle_config(given, *earlier_configs(given, begun))


def request_of(config: Config, allow_changes: bool | None) -> Request:
    return Request(config, Schedule(config).length, allow_changes)


def finished_summary(run: Path, config: Config, allow_changes: bool | None = None) -> Summary | None:
    """Returns the summary of a run that needs no more training. Refuses a folder that holds something else.

    The run's mirror may still lack the result.
    """
    stored = read_stored_run(run)
    if stored.summary:
        stored = replace(stored, summary=once_mirrored(stored.summary))
    request = request_of(config, allow_changes)
    plan = plan_resume(stored, request)
    if isinstance(plan, Finished):  # only now is it worth reading the data
        inputs = Inputs(config)
        inputs.read()
        fingerprint = plan.summary.get("dataset_fingerprint")
        sources = _sources(config, _open_dataset(run, config), fingerprint, inputs.here())
        plan = plan_resume(stored, replace(request, sources=sources))
    elif isinstance(plan, NeedsCheckpoint):
        _require_fixed_settings(run, request)
    _raise_refusal(plan)
    return plan.summary if isinstance(plan, Finished) else None


def _require_fixed_settings(run: Path, request: Request) -> None:
    """Refuses now what no checkpoint of the run would allow, so that nobody waits for a dataset to hear it."""
    manifest = manifests.newest(run / "checkpoints")
    if manifest is None:
        return
    stored = stored_checkpoint(run, manifest, online=request.config.online)
    assert stored.checkpoint is not None
    any_checkpoint = replace(stored, checkpoint=replace(stored.checkpoint, position=0))
    if isinstance(plan_resume(any_checkpoint, replace(request, allow_changes=True)), Refusal):
        _raise_refusal(plan_resume(any_checkpoint, request))


def require_same_experiment(run: Path, manifest: Manifest, config: Config) -> None:
    """Refuses a checkpoint of other settings, without opening the env or the data."""
    stored = stored_checkpoint(run, manifest, online=config.online)
    _raise_refusal(plan_resume(stored, request_of(config, allow_changes=None)))


def plan_from_checkpoint(
    run: Path,
    manifest: Manifest,
    config: Config,
    allow_changes: bool,
    dataset: Dataset | None,
    spaces: Spaces,
    inputs: Digests | None = None,
) -> Resume:
    """Returns how a job that has opened this dataset and has these spaces goes on from the checkpoint."""
    sources = _sources(config, dataset, manifest.dataset_fingerprint, inputs or {})
    request = replace(request_of(config, allow_changes), sources=sources, spaces=spaces)
    plan = plan_resume(stored_checkpoint(run, manifest, online=config.online), request)
    _raise_refusal(plan)
    assert isinstance(plan, Resume)
    return plan


def _raise_refusal(plan: Plan) -> None:
    if isinstance(plan, Refusal):
        raise InputError(plan.reason)


def _open_dataset(run: Path, config: Config) -> Dataset | None:
    """Opens the dataset with the columns and categories that the run's policy has."""
    if not config.dataset.paths:
        return None
    task = read_policy(policy_path(run)).task if policy_path(run).exists() else None
    return open_with(config.dataset.paths, config.dataset, task=task)


def _sources(
    config: Config, dataset: Dataset | None, stored_fingerprint: str | None, inputs: Digests
) -> Sources:
    """Returns the digests of the command's code, data and initial weights.

    A run may have stored an earlier kind of fingerprint. Data that matches it gets that one, and so compares equal.
    """
    fingerprint = None
    if dataset:
        is_same = migrations.has_fingerprint(dataset, stored_fingerprint)
        fingerprint = stored_fingerprint if is_same else dataset.fingerprint
    return Sources(digests(named_code(config)), fingerprint, starting_digest(config), inputs)
