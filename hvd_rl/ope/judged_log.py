"""The part of a log that a verdict may rest on, and what policies and baselines do at its steps.

That part is the episodes which no judged run has seen, from `--since` on, under the behaviour policy now in force.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import DatasetSettings
from hvd_rl.console import Console
from hvd_rl.datasets.schema.evidence import Role
from hvd_rl.datasets.schema.novelties import Novelties
from hvd_rl.datasets.table_rows import Cells
from hvd_rl.datasets.tables.actions import action_values
from hvd_rl.datasets.tables.cells import python_values
from hvd_rl.errors import InputError
from hvd_rl.networks.acting.policy import samples_in_evaluation
from hvd_rl.networks.network import Network
from hvd_rl.ope.baselines import Baseline, Column, Constant, Function, OtherRun, require_legal, stored_actions
from hvd_rl.ope.behaviour_model import Behaviour, fit_behaviour
from hvd_rl.ope.log_view import LogView
from hvd_rl.ope.logged_steps import LoggedSteps, episode_slots
from hvd_rl.ope.logger_change import present_behaviour
from hvd_rl.ope.periods import date_text
from hvd_rl.ope.recognition import recognize, record_episodes
from hvd_rl.replay.holdout import hold_out
from hvd_rl.replay.offline_data import OfflineData, load_data
from hvd_rl.runs.config_file import read_config
from hvd_rl.runs.migrations import has_fingerprint
from hvd_rl.runs.seen_episodes import SeenEpisodes, has_seen_nothing, read_seen_episodes
from hvd_rl.runs.summary_file import read_summary
from hvd_rl.serving.saved_run import SavedRun
from hvd_rl.specs.rows import NO_STEP
from hvd_rl.specs.spaces import ActionSpec

# Of a larger log, only a share of the episodes is used.
_MAX_STEPS = 2_000_000
_MAX_CELLS = 60_000_000  # steps * (features + actions)
_MAX_SEEN_STEPS = 100_000  # These only show what the behaviour policy is.
_FEATURE_BINS = 192  # that the estimators add to the features, at most
# A baseline's function gets no column that tells what was done or what came of it.
_KNOWN_BEFORE = (Role.EPISODE, Role.STEP, Role.TIME, Role.CLOCK, Role.FEATURE, Role.ALLOWED, Role.UNUSED)


class JudgedLog:
    """`runs` read the log alike. `in_force` has all steps under the present behaviour policy, and `steps` those
    of unseen episodes among them. A policy is given by its actions at the former.
    """

    def __init__(
        self,
        runs: Sequence[tuple[SavedRun, Network]],
        baseline: Baseline | None,
        since: float | None,
        max_updates: int,
        console: Console,
    ) -> None:
        run, network = runs[0]
        self._console = console
        self._settings = run.config.dataset
        self.data = data = _load(run, self._settings, console)
        self.action = data.task.action
        arrays = data.shard.arrays
        slots = np.flatnonzero(arrays["kind"] != NO_STEP)
        begins_episode = np.diff(slots, prepend=-2) > 1
        episode = begins_episode.cumsum() - 1

        self.untraced_runs: list[SavedRun] = []  # those that cannot tell which episodes they have seen
        self._is_seen = np.zeros(episode[-1] + 1, bool)
        self._seen_by_count = 0
        for each_run, _ in runs:
            self._mark_seen(each_run, data)
        if isinstance(baseline, OtherRun):
            self._baseline_data = self._load_alike(baseline.run)
            self._mark_seen(baseline.run, self._baseline_data)

        is_used = np.ones(len(slots), bool)
        if since is not None:
            is_used = self._dates_for_since(since)[slots] >= since
        is_seen = self._is_seen[episode]
        self.unseen_episodes = len(np.unique(episode[is_used & ~is_seen]))
        self.seen_episodes = len(np.unique(episode[is_used & is_seen]))
        view = self._view(run, network, data)
        cells_per_step = (
            view.features(slots[:1]).shape[1] + _FEATURE_BINS // 8 + (len(runs) + 6) * self.action.count
        )
        quantiles = arrays["quantile"][slots]
        max_steps = min(_MAX_STEPS, _MAX_CELLS // cells_per_step)
        is_unseen = _thinned(is_used & ~is_seen, quantiles, max_steps)
        self.is_thinned = is_unseen.sum() < np.sum(is_used & ~is_seen)
        is_used = is_unseen | _thinned(is_used & is_seen, quantiles, min(max_steps, _MAX_SEEN_STEPS))

        self.slots = slots[is_used]  # of the row that each step of `in_force` led to
        self.in_force = self._steps_at(self.slots, view, run.config.agent.gamma)
        self.in_force = replace(self.in_force, is_whole=begins_episode[is_used][self.in_force.first_steps])
        self.logger_changed: float | None = None
        if data.dates is None:
            behaviour = fit_behaviour(self.in_force, max_updates)
        else:
            dates = data.dates[self.slots]
            self.logger_changed, behaviour = present_behaviour(self.in_force, dates, max_updates)
            if self.logger_changed is not None:
                self.slots = self.slots[dates >= self.logger_changed]
                self.in_force = self.in_force.where(dates >= self.logger_changed)
        self.behaviour: Behaviour = behaviour
        self.is_unseen = ~is_seen[slots.searchsorted(self.slots)]
        self.steps = self.in_force.where(self.is_unseen) if self.is_unseen.any() else None

    @property
    def widening(self) -> float:
        """The factor on standard errors for episodes that were left out by their count alone.

        If the log is in truth another one, what remains has the noise of both logs.
        """
        return float(np.sqrt(1 + 2 * self._seen_by_count / max(1, self.unseen_episodes)))

    @property
    def start_slots(self) -> np.ndarray:
        """The slot of the first step of each episode in `steps`."""
        assert self.steps is not None
        return self.slots[self.is_unseen][self.steps.first_steps]

    @functools.cached_property
    def cells(self) -> Cells | None:
        table = self.data.dataset.table
        return table.read_cells() if table else None

    # Policies, in the form of the logged actions

    def policy_of(self, run: SavedRun, network: Network, data: OfflineData | None = None) -> np.ndarray:
        actions = self._view(run, network, data or self.data).actions(self.slots - 1)
        if not self.action.discrete:
            return self.in_force.scaled(actions)
        names = self.action.names
        foreign = [name for name in network.task.action.names if name not in names]
        if foreign:
            raise InputError(
                f"{run.path} has the action {foreign[0]}, which neither the log nor the policy has. Judge that run "
                "in its place, and give this one as the baseline."
            )
        policy = np.zeros((len(actions), len(names)), np.float32)
        policy[:, [names.index(name) for name in network.task.action.names]] = actions
        return policy

    def constant_policy(self, action: np.ndarray | int) -> np.ndarray:
        """Where the action is not allowed, this does as the behaviour policy does."""
        policy = self._as_policy(np.broadcast_to(action, (len(self.slots), *np.shape(action))))
        mask = self.in_force.mask
        return policy if mask is None else np.where(mask[:, [int(action)]], policy, self.behaviour.mean)

    def baseline_policy(self, baseline: Baseline) -> np.ndarray:
        if isinstance(baseline, OtherRun):
            return self.policy_of(baseline.run, baseline.run.network(), self._baseline_data)
        if isinstance(baseline, Constant):
            return self.constant_policy(baseline.action(self.action))
        place = self._place_of_step()
        if isinstance(baseline, Function):
            actions = baseline.actions(self._observations(), self.in_force.mask, self.action, place)
        else:
            actions = self._actions_in_column(baseline, place)
        require_legal(
            actions,
            self.in_force.mask,
            self.action,
            lambda step: f"--baseline {baseline.name}: {place(step)}",
        )
        return self._as_policy(actions)

    def _as_policy(self, actions: np.ndarray) -> np.ndarray:
        if self.action.discrete:
            return (actions[:, None] == np.arange(self.action.count)).astype(np.float32)
        return self.in_force.scaled(actions)

    def _actions_in_column(self, baseline: Column, place: Callable[[int], str]) -> np.ndarray:
        if self.cells is None:
            raise InputError(
                f"--baseline {baseline.name}: {self.data.dataset.name} is no table, and has no columns."
            )
        sheets = self.cells.sheets
        rows = self.data.shard.arrays["table_row"][self.slots]
        names = baseline.columns
        spec: ActionSpec | None = self.action if self.action.labels or self.action.continuous else None
        values = action_values(sheets, names, spec)[rows]
        is_blank = np.isnan(values).reshape(len(rows), -1)
        if is_blank.any():
            step, element = np.argwhere(is_blank)[0]
            raise sheets.error(rows[step], names[element], ", and a baseline has to decide in every row.")
        if self.action.labels:
            return values.astype(int)
        return stored_actions(
            values.tolist(), self.action, lambda step: f"--baseline {baseline.name}: {place(step)}"
        )

    def _observations(self) -> list[Any]:
        """Returns what a function is given at each step: a table's row as a dict, or else the observation."""
        arrays = self.data.shard.arrays
        if self.cells is None:
            spec = self.data.task.observation
            return [
                spec.nest([arrays[field.name][slot - 1].copy() for field in spec.fields])
                for slot in self.slots
            ]
        sheets, roles = self.cells
        hidden = {column.name for column in roles.all_columns() if column.role not in _KNOWN_BEFORE}
        names = [
            name
            for name in sheets.first.names
            if name not in hidden and all(t.has(name) for t in sheets.tables)
        ]
        rows = arrays["table_row"][self.slots]
        columns = [python_values(sheets, name)[rows].tolist() for name in names]
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]

    def _place_of_step(self) -> Callable[[int], str]:
        if self.cells is None:
            return lambda step: f"step {step:,} of {self.data.dataset.name}"
        return self.cells.sheets.places(self.data.shard.arrays["table_row"][self.slots])

    # Reading the log

    def _view(self, run: SavedRun, network: Network, data: OfflineData) -> LogView:
        return LogView(
            network,
            data.buffer(network.frame_stack),
            epsilon=run.config.evaluation.epsilon,
            sample=samples_in_evaluation(run.config, network),
            action_names=data.task.action.names,
        )

    def _steps_at(self, step_slots: np.ndarray, view: LogView, gamma: float) -> LoggedSteps:
        is_chosen = np.zeros(len(self.data.shard.arrays["kind"]), bool)
        is_chosen[step_slots] = True
        arrays = self.data.buffer(1, is_chosen).arrays | {
            name: array for name, array in self.data.shard.arrays.items() if name == "propensity"
        }
        slots = episode_slots(arrays["kind"])
        rows = {
            name: arrays[name][slots]
            for name in ("kind", "action", "reward", "mask", "propensity")
            if name in arrays
        }
        return LoggedSteps.from_rows(rows | {"features": view.features(slots)}, self.action, gamma)

    def _load_alike(self, run: SavedRun) -> OfflineData:
        """Returns the same steps, with the features that another run knows."""
        features = ("features", "next_features", "categorical", "known_before")
        its_features = run.config.dataset.columns.model_dump(include=set(features))
        columns = self._settings.columns.model_copy(update=its_features)
        data = _load(run, self._settings.model_copy(update={"columns": columns}), Console(speaks=False))
        for warning in data.dataset.warnings:
            if warning not in self.data.dataset.warnings:
                self._console.warn(f"--baseline {run.path}: {warning}")
        if not np.array_equal(data.shard.arrays["kind"], self.data.shard.arrays["kind"]):
            raise InputError(
                f"--baseline {run.path}: its features make other steps of the log than the policy's do."
            )
        return data

    def _dates_for_since(self, since: float) -> np.ndarray:
        dataset = self.data.dataset
        dates = self.data.dates
        if dates is None:
            cause = dataset.table and dataset.table.why_undated
            raise InputError(
                f"--since: {cause or f'{dataset.name} has no dates. Name their column with dataset.columns.time.'}"
            )
        latest = np.nanmax(dates[self.data.shard.arrays["kind"] != NO_STEP])
        if latest < since:
            raise InputError(
                f"--since {date_text(since)}: the last step of {dataset.name} is on {date_text(latest)}."
            )
        return dates

    def _mark_seen(self, run: SavedRun, data: OfflineData) -> None:
        seen = read_seen_episodes(run.path) or _traced_again(run, data)
        if not seen.is_complete:
            self.untraced_runs.append(run)
        for log in seen.logs:
            recognized = recognize(data, log)
            self._is_seen |= recognized.is_seen
            self._seen_by_count = max(self._seen_by_count, recognized.by_count)


def _load(run: SavedRun, settings: DatasetSettings, console: Console) -> OfflineData:
    task = run.policy.task
    name = f"the policy of {run.path}"
    return load_data(
        settings,
        Coordinator(Ranks()),
        console,
        task,
        name,
        task,
        masks=task.masked,
        novelties=Novelties.ACTIONS,
    )


def _thinned(is_chosen: np.ndarray, quantiles: np.ndarray, max_steps: int) -> np.ndarray:
    """Returns about `max_steps` of the chosen steps, in whole episodes."""
    if is_chosen.sum() <= max_steps:
        return is_chosen
    return is_chosen & (quantiles <= np.quantile(quantiles[is_chosen], max_steps / is_chosen.sum()))


def _traced_again(run: SavedRun, judged: OfflineData) -> SeenEpisodes:
    """Returns what a run without `seen_episodes.npz` has seen, if the log that it learned from is still at hand."""
    config = read_config(run.path)
    if has_seen_nothing(config) or not config.dataset.paths:
        return SeenEpisodes([], is_complete=has_seen_nothing(config))
    fingerprint = (read_summary(run.path) or {}).get("dataset_fingerprint")
    # The log may have moved to where the judged one is. A stored URL is not followed unasked.
    is_judged_log = has_fingerprint(judged.dataset, fingerprint)
    settings = (
        config.dataset.model_copy(update={"path": run.config.dataset.path})
        if is_judged_log
        else config.dataset
    )
    if not is_judged_log and any("://" in path for path in settings.paths):
        return SeenEpisodes([], is_complete=False)
    try:
        data = _load(run, settings, Console(speaks=False))
    except InputError:
        return SeenEpisodes([], is_complete=False)
    if not has_fingerprint(data.dataset, fingerprint):
        return SeenEpisodes([], is_complete=False)
    is_seen = True if config.online else hold_out(data, settings, Ranks()).seen(config.train.pick_policy)
    return SeenEpisodes(
        [record_episodes(data, is_seen, Ranks())], is_complete=not config.agent.initial_weights
    )
