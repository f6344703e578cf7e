"""The schema of a table, and `infer_schema`, which makes every decision about it from top to bottom."""

from dataclasses import dataclass, replace

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema import leaks
from hvd_rl.datasets.schema.allowed import infer_masked_actions
from hvd_rl.datasets.schema.chains import check_episodes_are_marked
from hvd_rl.datasets.schema.columns import assign_roles, expand
from hvd_rl.datasets.schema.end_rules import with_late_flags
from hvd_rl.datasets.schema.ends import Ends, place_ends
from hvd_rl.datasets.schema.evidence import Finding, Layout, Role, SchemaReport
from hvd_rl.datasets.schema.features import infer_observations, leave_out_info, require_complete_successors
from hvd_rl.datasets.schema.fitting import check_reward_is_no_cost
from hvd_rl.datasets.schema.flags import Flags, check_missing_flags, read_flags
from hvd_rl.datasets.schema.future import set_aside_future_columns
from hvd_rl.datasets.schema.layout import in_step_layout, infer_layout, with_stated_blanks
from hvd_rl.datasets.schema.novelties import Novelties, with_novelties
from hvd_rl.datasets.schema.order import RowOrder, check_gaps, infer_order, one_step_order
from hvd_rl.datasets.schema.outcomes import Outcomes, check_missing_outcomes, check_propensities, infer_action
from hvd_rl.datasets.schema.roles import Roles
from hvd_rl.datasets.schema.sorting.autoreset import last_rows_of_envs, without_resets
from hvd_rl.datasets.schema.sorting.doubts import check_file_order, check_sort_column
from hvd_rl.datasets.schema.sorting.late_flags import on_last_rows
from hvd_rl.datasets.schema.sorting.repeats import without_repeats
from hvd_rl.datasets.schema.table_values import MOST_COLUMNS
from hvd_rl.datasets.tables.action_parts import with_action_columns
from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.datasets.tables.table import Sheets
from hvd_rl.specs.spaces import ActionSpec, Feature, TaskSpec


@dataclass(frozen=True)
class TableSchema:
    """All that has to be decided about a table before its episodes can be built, with the evidence for it.

    A row holds an observation, the action taken from it, and what followed that action.
    """

    sheets: Sheets  # the table, brought into that layout
    layout: Finding[Layout]  # the one that its files have
    roles: Roles
    features: list[Feature]
    action: ActionSpec | None  # None for whole numbers, which state no range
    masked_actions: ActionSpec | None  # what the elements of a mask stand for, if the rows have masks
    order: RowOrder
    ends: Ends
    has_late_flags: bool  # whether its files flag each end on the first row of the next episode
    drop_incomplete_rows: bool

    def report(self) -> SchemaReport:
        """Returns the decisions without their arrays, with the columns in the order of the table's header."""
        table = self.sheets.first
        columns = sorted(self.roles.all_columns(), key=lambda column: table.positions[name_key(column.name)])
        return SchemaReport(
            columns=tuple(columns),
            episodes=self.order.grouping,
            order=self.order.ordering,
            ends=self.ends.finding,
            files=self.order.file_join,
            layout=self.layout,
        )


def infer_schema(
    sheets: Sheets,
    settings: ReadingSettings,
    task: TaskSpec | None,
    notes: Notes,
    novelties: Novelties = Novelties.NONE,
) -> TableSchema:
    """Returns the schema of a parsed table. Raises `InputError` or `Unreadable` where it cannot be told.

    With the `task` of a trained policy, the features and the action labels are that policy's, and the `novelties`.
    """
    policy_features = list(task.observation.features) if task else []
    file = str(sheets.first.file)

    # 1. Each column gets a role: from a setting, by a usual name, as `next_x` after `x`, or else as a feature.
    if task:
        settings = with_action_columns(settings, sheets.first, task.action)
    feature_names = [feature.name for feature in policy_features]
    trusted = {*feature_names, *expand(sheets.first, settings.columns.known_before, "known_before")}
    expect_masks = bool(task and task.masked)
    roles = assign_roles(
        sheets, settings.columns, feature_names, notes, expect_masks=expect_masks, strict=settings.strict
    )
    if settings.strict and roles.successors and not policy_features and settings.columns.features is None:
        leave_out_info(roles, trusted)
    if settings.strict:
        sheets = without_resets(without_repeats(sheets, roles, notes), roles, settings, notes)

    # 2. The actions are labels, whole numbers or quantities.
    sheets = with_stated_blanks(sheets, roles, settings)
    if task and novelties:
        task = with_novelties(task, sheets, roles, novelties, notes)
        policy_features = list(task.observation.features)
    action = infer_action(sheets, roles, settings, task, notes)
    outcomes = Outcomes.read(sheets, roles, action)
    check_reward_is_no_cost(roles, outcomes.rewards, file, notes)

    # 3. The rows are grouped into episodes and sorted, and each action is put beside its observation.
    if settings.strict:
        check_sort_column(sheets, roles, notes)
    flags, order = _episodes(sheets, roles, outcomes, settings, notes)
    if settings.strict and not flags.one_step and leaks.adopt_goes_on_flag(sheets, roles, order, trusted):
        flags, order = _episodes(sheets, roles, outcomes, settings, notes)
    if settings.strict:
        check_file_order(sheets, roles, order, trusted, _ignored_columns(sheets, settings), settings, notes)
    if moved_flags := on_last_rows(sheets, roles, flags, order, settings, notes):
        flags = moved_flags
        order = infer_order(sheets, roles, flags, outcomes.idle, settings, notes, stride=order.stride)
    layout = infer_layout(sheets, roles, flags, order, outcomes, action, settings, notes)
    if layout.answer is not Layout.STEP:
        sheets = in_step_layout(sheets, roles, order, layout.answer)
        action = infer_action(sheets, roles, settings, task, notes)
        outcomes = Outcomes.read(sheets, roles, action)
    idle = outcomes.idle

    # 4. Values may take a feature's role away: it holds the future or an outcome, is blank, or is about the step.
    #    The features that remain are numbers or categories.
    if not flags.one_step:
        set_aside_future_columns(
            sheets,
            roles,
            order,
            idle,
            notes,
            features_are_chosen=bool(policy_features) or settings.columns.features is not None,
            trusted=trusted,
            ignored=_ignored_columns(sheets, settings) if settings.strict else [],
        )
    check_episodes_are_marked(sheets, roles, flags, order, outcomes, settings, notes)
    if not roles.successors:
        check_gaps(sheets, order, settings, notes)
    if settings.strict:
        leaks.check_unread_times(sheets, roles, order, notes)
        leaks.check_marks_of_last_rows(sheets, roles, order, idle, trusted, notes)
        leaks.set_aside_outcomes(sheets, roles, order, outcomes, trusted, notes)
    observations = infer_observations(sheets, roles, order, idle, policy_features, trusted, settings, notes)
    if roles.successors:
        require_complete_successors(sheets, roles, observations.features, order, notes)

    # 5. Each episode is terminated, truncated or unfinished.
    ends = place_ends(
        sheets, roles, flags, order, layout.answer, observations.final, outcomes.rewards, settings, notes
    )
    if moved_flags:
        ends = replace(ends, finding=with_late_flags(ends.finding, settings))
    if not settings.drop_incomplete_rows:
        check_missing_outcomes(sheets, roles, outcomes, order, ends, notes)
        check_missing_flags(sheets, roles, order.rows[ends.unknown & order.last], notes)

    # 6. The optional columns have to fit the actions.
    if Role.PROPENSITY in roles:
        check_propensities(sheets, roles, outcomes, action, notes)
    masked_actions = None
    if Role.ALLOWED in roles:
        taken = outcomes.actions[outcomes.acted]
        masked_actions = infer_masked_actions(
            sheets, roles.columns(Role.ALLOWED), action, taken, settings, task
        )

    return TableSchema(
        sheets=sheets,
        layout=layout,
        roles=roles,
        features=observations.features,
        action=action,
        masked_actions=masked_actions,
        order=order,
        ends=ends,
        has_late_flags=moved_flags is not None,
        drop_incomplete_rows=settings.drop_incomplete_rows,
    )


def _episodes(
    sheets: Sheets, roles: Roles, outcomes: Outcomes, settings: ReadingSettings, notes: Notes
) -> tuple[Flags, RowOrder]:
    flags = read_flags(sheets, roles, outcomes.idle, settings, notes)
    if flags.one_step:
        return flags, one_step_order(sheets, roles, flags.one_step)
    flags = replace(flags, seams=last_rows_of_envs(sheets))
    stride = None if settings.strict else 1
    return flags, infer_order(sheets, roles, flags, outcomes.idle, settings, notes, stride=stride)


def _ignored_columns(sheets: Sheets, settings: ReadingSettings) -> list[str]:
    """Returns the columns in `dataset.columns.ignore` that every file has once."""
    names = expand(sheets.first, settings.columns.ignore, "ignore")[:MOST_COLUMNS]
    return [
        name
        for name in names
        if all(len(table.positions.get(name_key(name), [])) == 1 for table in sheets.tables)
    ]
