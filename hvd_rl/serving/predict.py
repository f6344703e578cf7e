"""`hvd_rl.predict`, which is also what the command `predict` runs: a policy's decision for each row of a table."""

import functools
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hvd_rl.config.frames import arrow_table, is_frame, with_columns
from hvd_rl.config.reading import ReadingSettings
from hvd_rl.console import Console
from hvd_rl.datasets.command_line import printable
from hvd_rl.datasets.guards import Unreadable, reading
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.opening import reading_settings
from hvd_rl.datasets.recognition import Kind, file_kind
from hvd_rl.datasets.tables.action_parts import element_names, in_element_order
from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.datasets.tables.loading import load_table
from hvd_rl.datasets.tables.nested import from_arrow, with_vectors_spread
from hvd_rl.datasets.tables.partitions import with_partitions
from hvd_rl.datasets.tables.table import Table, as_text
from hvd_rl.errors import InputError
from hvd_rl.serving.exploration import explored
from hvd_rl.serving.policy import Policy
from hvd_rl.serving.predictions_file import PredictionsFile, require_usable
from hvd_rl.serving.saved_run import open_run
from hvd_rl.serving.table_history import TableHistory, table_history
from hvd_rl.serving.table_inputs import IN_MEMORY, TableInputs, TableReader
from hvd_rl.serving.waivers import Waivers
from hvd_rl.specs.spaces import ActionSpec

# Takes float32 observations [rows, width], the mask or None, and for a recurrent policy the `TableHistory`.
# Returns the actions as the log names them, and the Q-values [rows, actions] or None.
Predict = Callable[..., tuple[Any, np.ndarray | None]]
Recall = Callable[[Table], TableHistory]


class Exploration(NamedTuple):
    share: float
    generator: np.random.Generator


def predict(
    run: str | os.PathLike[str],
    table: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    explore: float | None = None,
    seed: int | None = None,
    accept: str | Sequence[str] = (),
    mask_optional: bool = False,
    partial_history: bool = False,
    best: bool = False,
    trust_code: bool = False,
    **options: Any,
) -> Any:
    """Adds the policy's action and Q-values to each row of a table, as `hvd-rl predict` does.

    A DataFrame comes back as a copy with those columns. A file is written to `out`, and the result is its number of
    rows. With `explore`, that share of the actions is random, and `propensity` has each one's probability. The
    `options` say how to read the table, as those of `open_dataset` do.
    """
    if is_frame(table) == (out is not None) or not (is_frame(table) or isinstance(table, str | os.PathLike)):
        raise InputError("predict takes either a DataFrame, or a file and the file `out` to write.")
    if explore is not None and not 0 < explore <= 1:
        raise InputError(f"--explore {explore}: is a share, above 0 and at most 1.")
    settings = reading_settings(options)
    saved = open_run(Path(run), best=best, trust_code=trust_code)
    if "strict" not in options:  # It decides how the log's categories were decoded.
        settings = settings.model_copy(update={"strict": saved.config.dataset.strict})
    if explore and (saved.policy.task.action.counts or saved.policy.task.action.parts):
        raise InputError(f"{saved.path}: --explore needs Discrete or Box actions.")
    waivers = Waivers.of(accept, mask_optional)
    # A file is parsed, and its memory freed, before TensorFlow takes its own.
    policy = functools.cache(lambda: Policy(saved, waivers))
    reader = saved.table_reader(waivers, lambda: policy().network)
    notes = Notes()
    recall = None
    if saved.may_have_memory and policy().has_memory:
        inputs = policy().last_step_inputs
        recall = functools.partial(
            table_history,
            reader=reader,
            given=settings,
            trained=saved.config.dataset,
            inputs=inputs,
            notes=notes,
            partial=partial_history,
        )

    def decide(*arguments: Any) -> tuple[Any, np.ndarray | None]:
        return policy().on_rows(*arguments)

    exploration = Exploration(explore, np.random.default_rng(seed)) if explore else None
    if out is None:
        result = _annotate_frame(table, reader, decide, settings, notes, recall, exploration)
    else:
        source = Path(table).expanduser()
        result = annotate_table(
            source, Path(out).expanduser(), reader, decide, settings, notes, recall, exploration
        )
    for warning in notes.warnings:
        Console().warn(printable(warning))
    return result


def annotate_table(
    source: Path,
    out: Path,
    reader: TableReader,
    predict: Predict,
    settings: ReadingSettings | None = None,
    notes: Notes | None = None,
    recall: Recall | None = None,
    exploration: Exploration | None = None,
) -> int:
    """Writes the table `source` to `out` with the policy's predictions, and returns the number of rows.

    The ending of `out` chooses its format, and it appears only when whole. For a recurrent policy,
    `recall` finds the table's episodes.
    """
    settings = settings or ReadingSettings()
    notes = notes or Notes()
    with reading(source):
        if file_kind(source) not in (Kind.TABLE, Kind.RLLIB):
            raise Unreadable("is not a table: CSV, TSV, JSON Lines, Parquet or an Excel workbook.")
    require_usable(out, source)

    features = settings.columns.features or [feature.name for feature in reader.task.observation.features]
    # The feature `obs[0]` may be in a column called `obs`.
    expected = {name_key(spelling) for name in features for spelling in (name, name.split("[")[0])}
    table = load_table(source, settings, expected)
    for warning in table.warnings:
        notes.warn(warning)
    with reading(source):
        if not len(table):
            raise Unreadable("has no rows below a header.")
        (expanded,) = with_partitions([with_vectors_spread(table)], expected)
        inputs = reader.of_table(expanded, settings.columns, notes)
        history = recall(expanded) if recall else None
    decisions = _Decisions(table, reader, predict, exploration)
    rows = len(table)
    with reading(source), PredictionsFile(out, table, settings, decisions.names, decisions.filled) as file:
        file.set_aside(inputs, whole=history is not None)
        del table, expanded, inputs
        file.write(lambda inputs: decisions.columns(inputs, history))
    return rows


def _annotate_frame(
    frame: Any,
    reader: TableReader,
    predict: Predict,
    settings: ReadingSettings,
    notes: Notes,
    recall: Recall | None,
    exploration: Exploration | None,
) -> Any:
    with reading(IN_MEMORY):
        table = with_vectors_spread(from_arrow(IN_MEMORY, arrow_table(frame)))
        if not len(table):
            raise Unreadable("has no rows.")
        inputs = reader.of_table(table, settings.columns, notes)
        history = recall(table) if recall else None
    return with_columns(frame, _Decisions(table, reader, predict, exploration).columns(inputs, history))


class _Decisions:
    """Makes the columns that are added. The table's own stay, so a name that it already uses gets a prefix."""

    def __init__(
        self, table: Table, reader: TableReader, predict: Predict, exploration: Exploration | None
    ) -> None:
        self._spec = spec = reader.task.action
        self._predict = predict
        self._exploration = exploration
        elements = int(np.prod(spec.field.shape))
        in_log = list(reader.log_columns.get("action", []))
        if len(in_log) != elements:
            in_log = []
        if spec.parts:
            in_log = in_element_order(in_log, spec) if in_log else []
            actions = [f"action_{name}" for name in element_names(spec)]
        elif elements == 1:
            actions = ["action"]
        else:
            actions = [f"action_{name}" for name in in_log] or [
                f"action[{index}]" for index in range(elements)
            ]
        if any(name.startswith("action[") for name in in_log):
            actions = list(in_log)
        propensities = (reader.log_columns.get("propensity") or ["propensity"]) if exploration else []

        # A column that awaits the decisions is filled in.
        blank = {
            name_key(name): name
            for name in table.names
            if _is_blank(table, name, [*actions, *in_log, *propensities])
        }
        self.filled = list(blank.values())
        self._taken = set(table.positions) - blank.keys()
        self._spellings = blank
        self._action_names = {self._free(name): index for index, name in enumerate(actions)}
        for index, name in enumerate(in_log):
            if name_key(name) not in self._taken and name_key(name) not in map(name_key, actions):
                self._action_names[self._free(name)] = index
        self._propensity_names = list(map(self._free, propensities))
        self.names = [*self._action_names, *self._propensity_names]  # which the Q-values follow

    def columns(self, inputs: TableInputs, history: TableHistory | None) -> Mapping[str, np.ndarray]:
        actions, q_values = self._predict(*inputs) if history is None else self._predict(*inputs, history)
        propensities = {}
        if self._exploration:
            actions, chances = explored(actions, inputs.mask, self._spec, *self._exploration)
            propensities = dict.fromkeys(self._propensity_names, chances)
        elements = _element_columns(actions, self._spec)
        columns = {name: elements[index] for name, index in self._action_names.items()} | propensities
        if q_values is not None:
            for action, column in zip(self._spec.names, np.asarray(q_values).T, strict=True):
                columns[self._free(f"q_{action}")] = column
        return columns

    def _free(self, name: str) -> str:
        while name_key(name) in self._taken:
            name = f"predicted_{name}"
        return self._spellings.get(name_key(name), name)


def _element_columns(actions: Any, spec: ActionSpec) -> list[np.ndarray]:
    """Returns a column for each element of the flat action. Each part of a composite one keeps its own type."""
    if not spec.parts:
        return list(np.reshape(actions, (len(actions), -1)).T)
    in_flat_order = sorted(spec.parts, key=lambda part: part.spec.continuous)
    return [
        column
        for path, part_spec in in_flat_order
        for column in _element_columns(functools.reduce(operator.getitem, path, actions), part_spec)
    ]


def _is_blank(table: Table, name: str, wanted: list[str]) -> bool:
    if name_key(name) not in map(name_key, wanted) or len(table.positions[name_key(name)]) > 1:
        return False
    return as_text(table.typed(name)).unique().equals(pa.array([""], pa.large_string()))
