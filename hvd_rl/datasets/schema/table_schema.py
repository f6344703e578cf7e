"""The schema of a table, and `infer_schema`, which makes every decision about it from top to bottom."""

from dataclasses import dataclass

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.allowed import infer_masked_actions
from hvd_rl.datasets.schema.columns import assign_roles
from hvd_rl.datasets.schema.ends import Ends, place_ends, separate_time_limits
from hvd_rl.datasets.schema.evidence import Role, SchemaReport
from hvd_rl.datasets.schema.features import infer_observations, require_complete_successors
from hvd_rl.datasets.schema.flags import read_flags
from hvd_rl.datasets.schema.future import set_aside_future_columns
from hvd_rl.datasets.schema.order import RowOrder, infer_order, one_step_order
from hvd_rl.datasets.schema.outcomes import Outcomes, check_missing_outcomes, check_propensities, infer_action
from hvd_rl.datasets.schema.roles import Roles
from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.datasets.tables.table import Sheets, Table
from hvd_rl.specs.spaces import ActionSpec, Feature, TaskSpec


@dataclass(frozen=True)
class TableSchema:
    """All that has to be decided about a table before its episodes can be built, with the evidence for it.

    A row holds an observation, the action taken from it, and what followed that action.
    """

    roles: Roles
    features: list[Feature]
    action: ActionSpec | None  # None for whole numbers, which state no range
    masked_actions: ActionSpec | None  # what the elements of a mask stand for, if the rows have masks
    order: RowOrder
    ends: Ends
    drop_incomplete_rows: bool

    def report(self, table: Table) -> SchemaReport:
        """Returns the decisions without their arrays, with the columns in the order of the table's header."""
        columns = sorted(self.roles.all_columns(), key=lambda column: table.positions[name_key(column.name)])
        return SchemaReport(
            columns=tuple(columns),
            episodes=self.order.grouping,
            order=self.order.ordering,
            ends=self.ends.finding,
            files=self.order.file_join,
        )


def infer_schema(
    sheets: Sheets, settings: ReadingSettings, task: TaskSpec | None, notes: Notes
) -> TableSchema:
    """Returns the schema of a parsed table. Raises `InputError` or `Unreadable` where it cannot be told.

    With the `task` of a trained policy, the features and the action labels are that policy's.
    """
    policy_features = list(task.observation.features) if task else []
    features_are_chosen = bool(policy_features) or settings.columns.features is not None

    # 1. Each column gets a role: from a setting, by a usual name, as `next_x` after `x`, or else as a feature.
    feature_names = [feature.name for feature in policy_features]
    roles = assign_roles(
        sheets, settings.columns, feature_names, notes, expect_masks=bool(task and task.masked)
    )

    # 2. The actions are labels, whole numbers or quantities.
    action = infer_action(sheets, roles, settings, task, notes)
    outcomes = Outcomes.read(sheets, roles, action)
    idle = outcomes.idle

    # 3. The rows are grouped into episodes, and sorted.
    flags = read_flags(sheets, roles, idle, settings, notes)
    if flags.one_step:
        order = one_step_order(sheets, roles, flags.one_step)
    else:
        order = infer_order(sheets, roles, flags, idle, settings, notes)

    # 4. Values may take a feature's role away: it holds the future, is blank, or is about the step.
    #    The features that remain are numbers or categories.
    if not flags.one_step:
        set_aside_future_columns(sheets, roles, order, idle, notes, features_are_chosen=features_are_chosen)
    observations = infer_observations(sheets, roles, order, idle, policy_features, settings, notes)
    if roles.successors:
        require_complete_successors(sheets, roles, observations.features, order, notes)

    # 5. Each episode is terminated, truncated or unfinished.
    ends = place_ends(sheets, roles, flags, order, observations.final)
    if not settings.drop_incomplete_rows:
        check_missing_outcomes(sheets, roles, outcomes, order, ends, notes)
    ends = separate_time_limits(sheets, ends, order, settings, notes)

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
        roles=roles,
        features=observations.features,
        action=action,
        masked_actions=masked_actions,
        order=order,
        ends=ends,
        drop_incomplete_rows=settings.drop_incomplete_rows,
    )
