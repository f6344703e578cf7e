"""`plan_resume`: whether a command starts a run afresh, resumes it, finds it finished, or is refused.

Every such decision is made here, from plain values. Nothing in this file reads a file or asks another rank.

A job asks first with what the folder shows at a glance, so that it can end at once. If the answer is `NeedsCheckpoint`,
it chooses one, opens its env and data, and asks again. `training/resuming.py` makes both calls. The mirror and sweeps
ask the same function.

A setting that differs from the stored one is of one of three kinds:

    free        `FREE_ON_RESUME` in `config/comparing.py`, such as the length. These are not compared at all
    changeable  `CHANGEABLE` below. These are refused unless the command has `--allow-changes`
    fixed       all others. These are always refused

Changed code, and a changed `${env:NAME}` that is no secret, count as changeable. A changed dataset, or a changed file
that an argument names, counts as fixed.
"""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hvd_rl.agents.configuring import settings_like
from hvd_rl.config.comparing import changed_values, differences, experiment_settings
from hvd_rl.config.keys import is_agent_key
from hvd_rl.config.secrets import without_secrets
from hvd_rl.config.settings import Config
from hvd_rl.runs.code import CODE_FOLDER
from hvd_rl.runs.summary_file import Summary, reached_its_return
from hvd_rl.specs.spaces import TaskSpec

# What `--allow-changes` covers: what a schedule or a curriculum may vary while a run trains. A setting that shapes the
# network, defines what its values mean (as `agent.gamma` does) or decides the count of updates is not among them.
CHANGEABLE = (
    "optimizer.learning_rate",
    "optimizer.schedule",
    "optimizer.final_learning_rate",
    "optimizer.decay_updates",
    "optimizer.max_gradient_norm",
    "exploration.",
    "self_play.every_env_steps",
    "self_play.snapshot_share",
    "train.sync_period_updates",
    "env.kwargs",
    "env.max_episode_steps",
    "env.info_metrics",
    "env.action_mask",
    "agent.entropy_weight",
    "agent.value_weight",
    "agent.clip_range",
    "agent.max_kl",
    "agent.action_noise",
)
# After a change of these, the steps in the replay buffer are those of another env.
ENV_CHANGES = ("env.kwargs", "env.factory", "env.id", "env.wrappers")
_FLAG = "--allow-changes (in Python, allow_changes=True)"

Settings = Mapping[str, Any]  # as `experiment_settings` returns them


@dataclass(frozen=True)
class Sources:
    """The digests of what a run depends on besides its settings."""

    code: Mapping[str, str]  # by the key that names it
    dataset_fingerprint: str | None
    initial_weights_sha256: str | None
    inputs: Mapping[str, list[str]] = field(default_factory=dict)  # see `inputs.py`


class Spaces(NamedTuple):
    task: TaskSpec
    frame_stack: int


@dataclass(frozen=True)
class Checkpointed:
    """What a checkpoint says of its run."""

    settings: Settings
    position: int = 0  # in the unit of the run's length
    sources: Sources | None = None
    spaces: Spaces | None = None


@dataclass(frozen=True)
class StoredRun:
    """What a folder or a mirror holds. `stored.py` reads it."""

    path: Path
    mirror: str | None = None  # its URL, if this is the run's mirror
    is_run: bool = False
    file_in_the_way: str | None = None  # a file that a run would overwrite
    has_checkpoint: bool = False
    has_policy: bool = False
    has_best_policy: bool = False
    summary: Summary | None = None
    settings: Settings = field(default_factory=dict)  # of its config.yaml
    settings_error: str | None = None  # why that cannot be read
    checkpoint: Checkpointed | None = None  # the one to resume from, once it is chosen


@dataclass(frozen=True)
class Request:
    """What the command asks for."""

    config: Config
    length: int  # in env steps, or offline in updates
    allow_changes: bool | None  # None where the command has no such flag
    # These two are compared once they are known.
    sources: Sources | None = None
    spaces: Spaces | None = None


@dataclass(frozen=True)
class Fresh:
    """Nothing has been learned here, so the run begins."""


@dataclass(frozen=True)
class NeedsCheckpoint:
    """The run has begun, and only the checkpoint that it would go on from can tell whether it may."""


@dataclass(frozen=True)
class Resume:
    """The run goes on from a checkpoint."""

    changes: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)  # each key's old and new value
    warnings: tuple[str, ...] = ()

    @property
    def changes_env(self) -> bool:
        """Whether the stored steps no longer show what the env does."""
        return any(key.startswith(ENV_CHANGES) for key in self.changes)


@dataclass(frozen=True)
class Finished:
    """The run has all that the command asks for."""

    summary: Summary


@dataclass(frozen=True)
class Refusal:
    reason: str


Plan = Fresh | NeedsCheckpoint | Resume | Finished | Refusal


def plan_resume(stored: StoredRun, given: Request) -> Plan:
    if stored.checkpoint:
        return _plan_from_checkpoint(stored, stored.checkpoint, given)
    if not stored.is_run and not stored.has_checkpoint:
        if stored.file_in_the_way:
            return Refusal(
                f"{stored.path}: is not a run folder, and training would overwrite its {stored.file_in_the_way}."
            )
        return Fresh()
    if stored.summary and _has_its_return(stored, stored.summary, given):
        return _refuse_other_sources(stored, stored.summary, given) or Finished(stored.summary)
    if stored.summary and stored.summary["status"] == "finished":
        return _plan_after_the_end(stored, stored.summary, given)
    if stored.has_checkpoint:
        # Its own settings are compared when it has been chosen: config.yaml may have a change that it never saw.
        return NeedsCheckpoint()
    return _plan_without_checkpoint(stored, given)


def _plan_from_checkpoint(stored: StoredRun, checkpoint: Checkpointed, given: Request) -> Plan:
    refusal = (
        _refuse_other_settings(stored, checkpoint.settings, given, given.allow_changes)
        or _refuse_shorter_length(stored, checkpoint.position, given)
        or _refuse_other_data(stored, checkpoint.sources, given)
        or _refuse_other_spaces(stored, checkpoint.spaces, given)
    )
    if refusal:
        return refusal
    changed_sources = _changed_sources(checkpoint.sources, given)
    if changed_sources and not given.allow_changes:
        return Refusal(
            f"{_describe_source(stored, next(iter(changed_sources)), given)} To go on with the new one, add {_FLAG}. "
            f"Otherwise restore it, or "
            f"choose another --run folder.{_earlier_code(stored, checkpoint.sources, given)}"
        )
    changes = changed_values(*_comparable(checkpoint.settings, given.config)) | changed_sources
    return Resume(changes, _warnings_of_other_weights(checkpoint.sources, given))


def _plan_after_the_end(stored: StoredRun, summary: Summary, given: Request) -> Plan:
    """A finished run goes on only if the command asks for a greater length."""
    if stored.settings_error:
        return Refusal(stored.settings_error)
    config = given.config
    done = summary["env_steps" if config.online else "updates"]
    refusal = _refuse_other_settings(stored, stored.settings, given, given.allow_changes)
    refusal = refusal or _refuse_shorter_length(stored, done, given)
    if refusal:
        return refusal
    if given.length > done:
        if not stored.has_checkpoint:
            return Refusal(f"{stored.path}: is finished, and has no checkpoint left to continue from.")
        return NeedsCheckpoint()
    if changed_values(*_comparable(stored.settings, config)):
        return Refusal(
            f"{stored.path}: is finished, so new values would change nothing. "
            f"Raise {config.length_key} above {done:,}."
        )
    return _refuse_other_sources(stored, summary, given) or Finished(summary)


def _plan_without_checkpoint(stored: StoredRun, given: Request) -> Plan:
    """Starting again must not overwrite a trained policy, nor another experiment's best one."""
    if stored.has_policy:
        return Refusal(
            f"{stored.path}: holds a trained policy, and no checkpoint to resume from. Choose another --run folder; "
            f"{_warm_start_override(stored)} starts from this policy."
        )
    if stored.has_best_policy:
        if stored.settings_error:
            return Refusal(stored.settings_error)
        return _refuse_other_settings(stored, stored.settings, given, allow_changes=None) or Fresh()
    return Fresh()


def _has_its_return(stored: StoredRun, summary: Summary, given: Request) -> bool:
    """Returns whether this experiment has already reached the command's `train.stop_at_return`."""
    goal = given.config.train.stop_at_return
    if goal is None or not reached_its_return(summary) or summary["eval_return"] < goal:
        return False
    return not stored.settings_error and not changed_values(*_comparable(stored.settings, given.config))


def _comparable(settings: Settings, config: Config) -> tuple[Settings, Settings]:
    """Returns the stored settings and the command's, with the same keys.

    A key that was added after the run was stored had its default there. The keys of another agent do not count.
    """
    stored_values = experiment_settings(settings_like(config, {})) | without_secrets(settings)
    given_values = experiment_settings(config)
    stored_values = {
        key: value for key, value in stored_values.items() if key in given_values or not is_agent_key(key)
    }
    return stored_values, given_values


def _refuse_other_settings(
    stored: StoredRun, settings: Settings, given: Request, allow_changes: bool | None
) -> Refusal | None:
    stored_values, given_values = _comparable(settings, given.config)
    changed = changed_values(stored_values, given_values)
    unchangeable = [key for key in changed if not key.startswith(CHANGEABLE)]
    if not changed or (allow_changes and not unchangeable):
        return None
    difference = f"holds a different experiment:{differences(stored_values, given_values, ('there', 'now'))}"

    if stored.mirror:
        cure = "Resume it with the settings that it has" if unchangeable else "Add --allow-changes to go on"
        place = given.config.place("checkpoint.mirror")
        return Refusal(f"{place}: {stored.mirror} {difference}\n{cure}, or choose another checkpoint.mirror.")

    cure = "Resume it with the settings that it has, or choose another --run folder"
    command_has_flag = allow_changes is not None
    if command_has_flag and not unchangeable:
        cure = f"To go on with the new values, add {_FLAG}. Otherwise choose another --run folder"
    elif command_has_flag:
        if stored.has_policy:
            cure += f"; there, {_warm_start_override(stored)} starts from this run's policy"
        if len(unchangeable) < len(changed):
            cure = f"--allow-changes does not cover {', '.join(unchangeable)}, only the rest. {cure}"
        elif allow_changes:
            cure = f"--allow-changes does not cover {', '.join(unchangeable)}. {cure}"
    return Refusal(f"{stored.path}: {difference}\n{cure}.")


def _refuse_shorter_length(stored: StoredRun, done: int, given: Request) -> Refusal | None:
    if given.length >= done:
        return None
    return Refusal(
        f"{given.config.place(given.config.length_key)}: {stored.path} has already reached {done:,}. "
        "Raise the length to continue it, or choose another --run folder."
    )


def _refuse_other_data(stored: StoredRun, sources: Sources | None, given: Request) -> Refusal | None:
    if not (sources and given.sources):
        return None
    if sources.dataset_fingerprint != given.sources.dataset_fingerprint:
        what = f"{given.config.place('dataset.path')}:"
    elif files := _changed_inputs("file:", sources, given.sources):
        key, _, path = next(iter(files)).partition("=")
        what = f"{given.config.place(key)}: {path}"
    else:
        return None
    return Refusal(
        f"{what} is not the data that {stored.path} was trained on. "
        f"Choose another --run folder; {_warm_start_override(stored)} goes on from this run's policy."
    )


def _refuse_other_spaces(stored: StoredRun, spaces: Spaces | None, given: Request) -> Refusal | None:
    if not (spaces and given.spaces) or spaces == given.spaces:
        return None
    before = spaces.task
    now = given.spaces.task
    return Refusal(
        f"{stored.path}: the env's spaces have changed. It was trained on {before.observation.describe()} with "
        f"{before.action.count} actions, and now gets {now.observation.describe()} with {now.action.count}."
    )


def _refuse_other_sources(stored: StoredRun, summary: Summary, given: Request) -> Refusal | None:
    """A finished result is only good for the code, the initial weights and the data that made it."""
    if given.sources is None:
        return None
    config = given.config
    sources = Sources(
        summary.get("code", {}),
        summary.get("dataset_fingerprint"),
        summary.get("initial_weights_sha256"),
        summary.get("inputs", {}),
    )
    if changed := _changed_sources(sources, given):
        cure = "Choose another --run folder"
        if given.allow_changes is not None:
            cure += f", or raise {config.length_key} and add {_FLAG}"
        cause = _describe_source(stored, next(iter(changed)), given, is_finished=True)
        return Refusal(f"{cause} {cure}.{_earlier_code(stored, sources, given)}")
    if _initial_weights_differ(sources, given.sources):
        return Refusal(
            f"{config.place('agent.initial_weights')}: {stored.path} is finished, but started from other weights "
            f"than {config.agent.initial_weights} holds now. Choose another --run folder."
        )
    return _refuse_other_data(stored, sources, given)


def _warnings_of_other_weights(sources: Sources | None, given: Request) -> tuple[str, ...]:
    """An unfinished run no longer needs its initial weights, whose own run may well have gone on."""
    if not (sources and given.sources and _initial_weights_differ(sources, given.sources)):
        return ()
    config = given.config
    return (
        f"{config.place('agent.initial_weights')} has no effect: the run resumes, and began from other weights "
        f"than {config.agent.initial_weights} holds now.",
    )


def _changed_sources(stored: Sources | None, given: Request) -> dict[str, tuple[str, str]]:
    """Returns the old and the new digest of changed code, by its key, and of changed variables, by `key=NAME`."""
    now = given.sources
    if not (stored and now):
        return {}
    code = {key: (stored.code[key], now.code[key]) for key in _keys_of_changed_code(stored, now)}
    return code | _changed_inputs("variable:", stored, now)


def _keys_of_changed_code(stored: Sources, now: Sources) -> list[str]:
    """An edit that leaves the code's meaning as it was, such as one of a comment, is no change."""

    def means_the_same(key: str) -> bool:
        meaning = stored.inputs.get(f"code:{key}")
        return meaning is not None and meaning == now.inputs.get(f"code:{key}")

    edited = [key for key, digest in stored.code.items() if now.code.get(key, digest) != digest]
    return [key for key in edited if not means_the_same(key)]


def _changed_inputs(kind: str, stored: Sources, now: Sources) -> dict[str, tuple[str, str]]:
    """Returns the old and the new digest of each input of this kind that no rank of the stored job had."""
    changed = {}
    for name, digests in stored.inputs.items():
        new_digests = [digest for digest in now.inputs.get(name, []) if digest not in digests]
        if name.startswith(kind) and digests and new_digests:
            changed[name.removeprefix(kind)] = (digests[0], new_digests[0])
    return changed


def _describe_source(stored: StoredRun, name: str, given: Request, *, is_finished: bool = False) -> str:
    """Returns a sentence on one of the names that `_changed_sources` returns."""
    key, _, variable = name.partition("=")
    what = f"value of the variable {variable}" if variable else f"version of {given.config.value(key)}"
    was = "is finished, but was" if is_finished else "was"
    return f"{given.config.place(key)}: {stored.path} {was} trained with another {what}."


def _earlier_code(stored: StoredRun, sources: Sources | None, given: Request) -> str:
    if not (sources and given.sources and (keys := _keys_of_changed_code(sources, given.sources))):
        return ""
    return f" The earlier code is in {stored.path / CODE_FOLDER / sources.code[keys[0]]}."


def _initial_weights_differ(stored: Sources, now: Sources) -> bool:
    """The folder that a run started from may be gone since, which is no difference."""
    digests = {stored.initial_weights_sha256, now.initial_weights_sha256}
    return len(digests) > 1 and None not in digests


def _warm_start_override(stored: StoredRun) -> str:
    return shlex.quote(f"agent.initial_weights={stored.path}")
