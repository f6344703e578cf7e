"""Opens whatever the user names as one dataset of checked episodes."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError

from hvd_rl.config.frames import is_frame, saved_frame
from hvd_rl.config.reading import ColumnSettings, ReadingSettings
from hvd_rl.datasets.dataset import Dataset, Part
from hvd_rl.datasets.discovery import find_sources
from hvd_rl.datasets.fingerprint import fingerprint_of
from hvd_rl.datasets.guards import Unreadable, listing, reading
from hvd_rl.datasets.log import Log, LogPart
from hvd_rl.datasets.notes import Ledger, Notes
from hvd_rl.datasets.readers import open_source, search_for, unread_settings
from hvd_rl.datasets.schema.novelties import Novelties
from hvd_rl.datasets.settling import settled_logs
from hvd_rl.datasets.spaces.box_actions import bounds_text, box_action, same_elements, states_bounds
from hvd_rl.datasets.spaces.stated_spaces import MOST_STATED_ACTIONS
from hvd_rl.datasets.spaces.task_matching import describe_actions, same_structure
from hvd_rl.datasets.values import checked_block
from hvd_rl.errors import InputError, suggestion
from hvd_rl.specs.episodes import EpisodeBlock
from hvd_rl.specs.spaces import ActionSpec, ObservationSpec, TaskSpec
from hvd_rl.urls import require_no_credentials, url_of

PathName = str | os.PathLike[str]


def open_dataset(path: PathName | Sequence[PathName] | Any, **options: Any) -> Dataset:
    """Opens a file, a folder, a glob or a list of them, here or at a URL, in any known format.

    It also takes a table in memory: a pandas or polars DataFrame, an Arrow table, or a dict of arrays.

    The options are the reading keys under `dataset` in a config, such as `action_count=6` or
    `columns={"reward": "profit"}`. Bad input raises `InputError`, here or when the episode is read.
    """
    given: list[Any] = list(path) if isinstance(path, list | tuple) else [path]
    with ExitStack() as stack:
        # A table is read whole when it is opened, so no copy of a frame has to outlast this call.
        folder = Path(stack.enter_context(TemporaryDirectory())) if any(map(is_frame, given)) else None
        names = [saved_frame(name, folder) if is_frame(name) else name for name in given]
        if not names or not all(isinstance(name, str | os.PathLike) and os.fspath(name) for name in names):
            raise InputError(
                f"A dataset is a path, a DataFrame, a dict of arrays or a list of those, not {path!r:.200}."
            )
        return open_with([url_of(name) or os.fspath(name) for name in names], reading_settings(options))


def reading_settings(options: dict[str, Any]) -> ReadingSettings:
    """Returns the options as settings. Raises `InputError` for the first that is unknown or invalid."""
    try:
        return ReadingSettings.model_validate(options)
    except ValidationError as error:
        problem = error.errors()[0]
    key = ".".join(word for word in problem["loc"] if isinstance(word, str))
    if problem["type"] == "extra_forbidden":
        known = [*ReadingSettings.model_fields, *(f"columns.{name}" for name in ColumnSettings.model_fields)]
        raise InputError(f"Unknown reading option {key}.{suggestion(key, known)}")
    cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
    raise InputError(f"Reading option {key}: {cause} (got {problem['input']!r}).")


def open_with(
    paths: list[str],
    settings: ReadingSettings,
    *,
    task: TaskSpec | None = None,
    novelties: Novelties = Novelties.NONE,
) -> Dataset:
    """Opens the dataset at these paths. With `task`, a table gets that task's features and labels, and `novelties`."""
    for url in filter(None, map(url_of, paths)):
        require_no_credentials(url)
    name = paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"
    notes = Notes()
    with reading(name):
        sources = find_sources(paths, search_for(settings))
        logs = settled_logs(
            lambda chosen: [
                log for source in sources for log in open_source(source, chosen, task, novelties)
            ],
            settings,
            name,
        )
        spec = _shared_observation(logs)
        action = _shared_action(logs, settings, name)
        files = [file for log in logs if not log.env for file in log.files]
        fingerprint = fingerprint_of(files, settings, spec, action)
    first = logs[0]
    if first.mask_width and not action:
        action = first.masked_actions or ActionSpec(first.mask_width)

    # A policy that was trained on a table brings that table's settings to any other log.
    from_a_table = bool(task and task.observation.features)
    for unread in unread_settings(settings, {source.kind for source in sources}, logs):
        if unread.changes_meaning and settings.strict and not from_a_table:
            raise InputError(f"{name}: {unread.text} Leave it out.")
        notes.warn(unread.text)
    continuous = bool(action and action.box)
    for key in ("actions_normalized", "clip_actions"):
        if getattr(settings, key) and action and not continuous:
            notes.warn(f"dataset.{key} has no effect: {name} has discrete actions.")
    ledger = Ledger()
    ledger.add(notes)
    for log in logs:
        ledger.add(log.notes)

    parts = _checked_parts(logs, spec, action, ledger)
    if not parts:
        raise InputError(f"{name}: holds no transitions.")
    return Dataset(
        format=", ".join(dict.fromkeys(log.format for log in logs)),
        observation_spec=spec,
        action_spec=action,
        parts=parts,
        fingerprint=fingerprint,
        warnings=ledger.total.warnings,
        frame_stack=max((log.frame_stack for log in logs if log.frame_stack), default=None),
        masked=bool(first.mask_width),
        missing=sum((log.notes.missing for log in logs), Counter()),
        dropped=ledger.total.dropped,
        fingerprint_with=partial(fingerprint_of, files, settings, spec, action),
        name=name,
        allowed_column=first.allowed_column,
        row_order=first.row_order,
        actions_normalized=_shared_units(logs),
        files=files,
        schemas=list(dict.fromkeys(log.schema for log in logs if log.schema)),
        table=first.table if len(logs) == 1 else None,
    )


def _checked_parts(
    logs: list[Log], spec: ObservationSpec, action: ActionSpec | None, ledger: Ledger
) -> list[Part]:
    parts: list[Part] = []
    for number, log in enumerate(logs):
        # Each log numbers its episodes from zero.
        checker = _Checker(spec, action, ledger, id_prefix=f"{number}:" if len(logs) > 1 else "")
        for part in log.parts:
            parts.append(Part(partial(checker.blocks, part, len(parts)), part.groups))
    return parts


class _Checker(NamedTuple):
    """Reads the parts of one log, and checks their values against the dataset's spaces."""

    spec: ObservationSpec
    action: ActionSpec | None
    ledger: Ledger
    id_prefix: str

    def blocks(self, part: LogPart, index: int) -> Iterator[EpisodeBlock]:
        """Yields the part's episodes that have a transition. `index` is the part's number in the dataset."""
        notes = Notes()
        with reading(part.place):
            for episodes in part.read(notes):
                block = self._checked(EpisodeBlock.of(episodes), part)
                block = block.select(block.lengths > block.leads)
                if self.id_prefix:
                    ids = [f"{self.id_prefix}{episode_id}" for episode_id in block.ids]
                    block = replace(block, ids=np.array(ids, object))
                if len(block.ids):
                    yield block
        self.ledger.add(notes, index)

    def _checked(self, block: EpisodeBlock, part: LogPart) -> EpisodeBlock:
        try:
            return checked_block(block, self.spec, self.action)
        except Unreadable as error:
            # Each half is checked again, so that the message names the first faulty episode and counts its steps.
            if len(block.ids) > 1:
                first_half = np.arange(len(block.ids)) < len(block.ids) // 2
                self._checked(block.select(first_half), part)
                self._checked(block.select(~first_half), part)
            place = part.group_place(int(block.groups[0])) if part.group_place else part.place
            raise InputError(f"{place}: episode {block.ids[0]}: {error}") from None


def _shared_observation(logs: list[Log]) -> ObservationSpec:
    """Returns the observation that all logs have, with a table's feature names if there is one among them."""
    first = logs[0]
    for log in logs[1:]:
        if log.observation_spec.fields != first.observation_spec.fields or log.mask_width != first.mask_width:
            raise _mismatch(first, log, _describe_observation(first), _describe_observation(log))
    tables = [log for log in logs if log.observation_spec.features]
    if not tables:
        return first.observation_spec
    for log in tables[1:]:
        if log.observation_spec != tables[0].observation_spec:
            raise _mismatch(tables[0], log, _describe_observation(tables[0]), _describe_observation(log))
    return tables[0].observation_spec


def _describe_observation(log: Log) -> str:
    spec = log.observation_spec
    text = spec.describe()
    if spec.features:
        text += " from " + listing(
            f"{feature.name} ({'/'.join(feature.categories)})" if feature.categories else feature.name
            for feature in spec.features
        )
    if log.mask_width:
        text += f" with masks for {log.mask_width} actions"
    return text


def _shared_action(logs: list[Log], settings: ReadingSettings, name: str) -> ActionSpec | None:
    """Returns the actions that all logs and the settings agree on, or None if nothing states them."""
    if model := next((log for log in logs if log.action_spec and log.action_spec.counts), None):
        return _shared_elements(logs, model, settings, name)
    states_box = any(log.action_spec and log.action_spec.low for log in logs)
    states_anything = any(log.action_spec or log.mask_width for log in logs)
    are_quantities = settings.actions_normalized or settings.continuous_actions
    if states_box or (are_quantities and not states_anything):
        return _shared_box(logs, settings, name)

    first = next((log for log in logs if log.action_spec), logs[0])
    stated = first.action_spec
    labels = stated.labels if stated else ()
    for log in logs:
        if log.action_spec != stated and (log.action_spec or labels):
            raise _mismatch(first, log, _describe_actions(stated), _describe_actions(log.action_spec))
    if settings.action_labels and tuple(settings.action_labels) != labels and "table" not in first.format:
        raise InputError(f"{name}: has {_describe_actions(stated)}, which dataset.action_labels contradicts.")
    if settings.continuous_actions and settings.strict:
        raise InputError(
            f"{name}: states that its actions are discrete. Leave out dataset.continuous_actions."
        )

    count = settings.action_count or (stated.count if stated else None)
    start = settings.action_start
    if start is None:
        start = stated.start if stated else 0
    if labels and (count != len(labels) or start != 0):
        raise InputError(
            f"{name}: has {_describe_actions(stated)}, which dataset.action_count or dataset.action_start "
            "contradicts. To add actions that the log never took, list all in dataset.action_labels."
        )
    if count and count > MOST_STATED_ACTIONS:
        raise InputError(f"{name}: claims {count:,} actions; there may be 1 to {MOST_STATED_ACTIONS:,}.")
    if count is None and start:
        raise InputError(f"{name}: dataset.action_start needs dataset.action_count.")
    return None if count is None else ActionSpec(count, start, labels)


def _shared_elements(logs: list[Log], model: Log, settings: ReadingSettings, name: str) -> ActionSpec | None:
    """Returns the `model`'s action, which has several elements and not only quantities. All logs need the same."""
    for key in ("action_count", "action_start", "action_labels", "continuous_actions"):
        if getattr(settings, key) not in (None, False):
            raise InputError(
                f"{name}: has {_describe_actions(model.action_spec)}, which dataset.{key} is not for."
            )
    for log in logs:
        if log.action_spec != model.action_spec:
            raise _mismatch(
                model, log, _describe_actions(model.action_spec), _describe_actions(log.action_spec)
            )
    return model.action_spec


def _shared_box(logs: list[Log], settings: ReadingSettings, name: str) -> ActionSpec:
    """Returns the continuous actions of all logs. One of whole numbers, or without bounds, adopts the others'."""
    for key in ("action_count", "action_start", "action_labels"):
        if getattr(settings, key) is not None:
            raise InputError(f"{name}: its actions are continuous, and dataset.{key} is for discrete ones.")

    def action_of(log: Log) -> ActionSpec:
        return log.action_spec or box_action(())

    model = max(logs, key=lambda log: (states_bounds(action_of(log)), log.action_spec is not None))
    shared = action_of(model)
    for log in logs:
        action = action_of(log)
        same_bounds = not states_bounds(action) or (action.low, action.high) == (shared.low, shared.high)
        same_parts = not (action.parts and shared.parts) or same_structure(action, shared)
        if log.mask_width or not (
            action.low and same_parts and same_elements(action.shape, shared.shape) and same_bounds
        ):
            other = model
            if log is model:
                other = next((candidate for candidate in logs if action_of(candidate).low), logs[0])
            raise _mismatch(
                other, log, _describe_actions(action_of(other)), _describe_actions(log.action_spec)
            )
        if bool(log.actions_normalized) != bool(model.actions_normalized):
            raise _mismatch(model, log, _describe_scale(model), _describe_scale(log))
    return shared


def _shared_units(logs: list[Log]) -> bool | None:
    """Returns whether the logs' actions are normalized, or None unless all say so or all deny it."""
    answers = {log.actions_normalized for log in logs}
    return answers.pop() if len(answers) == 1 else None


def _describe_scale(log: Log) -> str:
    return "normalized actions" if log.actions_normalized else "unscaled ones"


def _describe_actions(action: ActionSpec | None) -> str:
    if action is None:
        return "numbered actions"
    if action.parts or action.counts:
        return describe_actions(action)
    if action.low:
        return f"continuous actions of shape {action.shape} in {bounds_text(action.low, action.high)}"
    if action.labels:
        return f"the actions {listing(action.labels)}"
    return f"{action.count} actions from {action.start}"


def _mismatch(first: Log, second: Log, first_has: str, second_has: str) -> InputError:
    return InputError(
        f"{first.files[0]} has {first_has}, but {second.files[0]} has {second_has}. They cannot form one dataset."
    )
