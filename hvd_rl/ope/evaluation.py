"""Judges the policies of saved runs on a log, as `hvd-rl evaluate --dataset` does."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.cluster.host import usable_cores
from hvd_rl.console import Console
from hvd_rl.errors import InputError
from hvd_rl.networks.acting.policy import samples_in_evaluation
from hvd_rl.networks.network import Network
from hvd_rl.networks.torsos import sees_images
from hvd_rl.ope.estimates_file import write_estimate
from hvd_rl.ope.fitted_q import default_updates
from hvd_rl.ope.log_view import LogView
from hvd_rl.ope.logged_steps import LoggedSteps, episode_slots
from hvd_rl.ope.verdict import FITS, Result, confirmed, judge
from hvd_rl.replay.offline_data import OfflineData, load_data
from hvd_rl.runs.config_file import read_config
from hvd_rl.runs.migrations import has_fingerprint
from hvd_rl.runs.summary_file import read_summary
from hvd_rl.serving.saved_run import SavedRun
from hvd_rl.specs.rows import Rows

# Of a larger log, only a share of the episodes is used.
_MAX_STATES = 2_000_000
_MAX_CELLS = 60_000_000  # states * (features + actions)
_BEST_FIRST = ("better", "unknown", "worse")


class _Candidate(NamedTuple):
    run: SavedRun
    network: Network


def evaluate_on_log(runs: Sequence[SavedRun], updates: int | None, console: Console) -> list[Result]:
    """Returns each run's result on the log that its config names, best first, and keeps it in the run's folder.

    `updates` is the length of each fit. By default that follows from the log's horizon.
    """
    _require_comparable(runs)
    results = []
    for group in _groups(runs):
        results += _evaluate_group(group, updates, console)
    return sorted(results, key=lambda result: (_BEST_FIRST.index(result["verdict"]), -result["lift"]))


def _require_comparable(runs: Sequence[SavedRun]) -> None:
    """Raises unless a log can judge every run, and all have one discount."""
    first = runs[0]
    for run in runs:
        if run.policy.task.action.counts:
            raise InputError(f"{run.path}: --dataset needs Discrete or Box actions.")
        evaluation = run.config.evaluation
        if run.policy.task.action.continuous and (evaluation.epsilon or evaluation.sample):
            setting = "evaluation.epsilon=0" if evaluation.epsilon else "evaluation.sample=false"
            raise InputError(
                f"{run.path}: with Box actions, a log judges only the policy's best one. Add {setting}."
            )
        if run.config.agent.recurrent:
            raise InputError(
                f"{run.path}: its policy has memory, and --dataset judges only policies that act on single "
                "observations. Evaluate it in an env, such as with env.id=NAME."
            )
        if run.config.agent.gamma != first.config.agent.gamma:
            raise InputError(
                f"{run.path} has agent.gamma {run.config.agent.gamma:g}, and {first.path} has "
                f"{first.config.agent.gamma:g}, so their returns do not compare. Evaluate them one at a time."
            )


def _groups(runs: Sequence[SavedRun]) -> list[list[_Candidate]]:
    """Groups the runs that read the log alike. They share their fits, so that chance moves their estimates alike."""
    groups: dict[str, list[_Candidate]] = {}
    for run in runs:
        network = run.network()
        task = run.policy.task
        reading = run.config.dataset.model_dump(exclude={"validation_fraction"})
        # The features of an image are those of the run's own network.
        features_from = run.path if sees_images(network.name, task.observation) else None
        key = repr((task, network.frame_stack, reading, features_from))
        groups.setdefault(key, []).append(_Candidate(run, network))
    return list(groups.values())


def _evaluate_group(group: list[_Candidate], updates: int | None, console: Console) -> list[Result]:
    first = group[0]
    config = first.run.config
    task = first.network.task
    policy_name = f"the policy of {first.run.path}"
    data = load_data(
        config.dataset, Coordinator(Ranks()), console, task, policy_name, task, masks=task.masked
    )
    rows, policies = _rows_and_policies(data, group)

    def judged(title: str, rows: Rows, policies: np.ndarray, fits: int) -> list[Result]:
        steps, policies = LoggedSteps.from_rows(rows, policies, task.action, config.agent.gamma)
        threads = config.cluster.threads or usable_cores()
        with console.task(title) as show_progress:
            return judge(steps, policies, updates or default_updates(steps), threads, show_progress, fits)

    def judged_on_held_out(column: int, trained_share: float) -> Result | None:
        held_out = rows["quantile"] >= trained_share
        if not held_out.any():
            return None
        held_out_rows = {name: values[held_out] for name, values in rows.items()}
        (result,) = judged("held-out episodes", held_out_rows, policies[held_out][:, [column]], FITS // 2)
        return result

    results = []
    for column, result in enumerate(judged("fitted Q evaluation", rows, policies, FITS)):
        run = group[column].run
        trained_share = _share_trained_on(run, data)
        if trained_share > 0 and result["verdict"] == "better":
            result = confirmed(result, judged_on_held_out(column, trained_share))
        result["run"] = str(run.path)
        result["caveats"] = _caveats(run, result, data, is_training_log=trained_share > 0)
        try:
            write_estimate(run.path, run.policy.digest, data.dataset, run.config.evaluation, result)
        except InputError as error:
            console.warn(f"The estimate is not kept for `hvd-rl report`: {error}")
        results.append(result)
    return results


def _rows_and_policies(data: OfflineData, group: list[_Candidate]) -> tuple[Rows, np.ndarray]:
    """Returns the rows of as many episodes as fit in memory, and the actions there, [states, policies, width]."""
    first_network = group[0].network
    buffer = data.buffer(first_network.frame_stack)
    views = [
        LogView(
            network,
            buffer,
            epsilon=run.config.evaluation.epsilon,
            sample=samples_in_evaluation(run.config, network),
        )
        for run, network in group
    ]

    slots = episode_slots(buffer.arrays["kind"])
    feature_count = views[0].features(slots[:1]).shape[1]
    cells_per_state = feature_count + (len(group) + 3) * first_network.task.action.count
    share_that_fits = min(_MAX_STATES, _MAX_CELLS / cells_per_state) / len(slots)
    quantiles = data.shard.arrays["quantile"][slots]
    slots = slots[quantiles <= max(share_that_fits, quantiles.min())]

    rows = {name: buffer.arrays[name][slots] for name in ("kind", "action", "reward")}
    for name in ("quantile", "propensity"):
        if name in data.shard.arrays:
            rows[name] = data.shard.arrays[name][slots]
    rows["features"] = views[0].features(slots)
    return rows, np.stack([view.actions(slots) for view in views], axis=1)


def _share_trained_on(run: SavedRun, data: OfflineData) -> float:
    """Returns the quantile below which this log's episodes were the run's training data, or 0 for another log."""
    summary = read_summary(run.path) or {}
    if not has_fingerprint(data.dataset, summary.get("dataset_fingerprint")):
        return 0
    training_config = read_config(run.path)
    share = training_config.dataset.fraction
    held_out_share = training_config.dataset.validation_fraction
    if not training_config.online and data.episodes * share * held_out_share >= 1:
        share *= 1 - held_out_share
    return share / run.config.dataset.fraction


def _caveats(run: SavedRun, result: Result, data: OfflineData, *, is_training_log: bool) -> list[str]:
    discrete = run.policy.task.action.discrete
    caveats = []
    if is_training_log:
        caveats.append("The policy was trained on this same log, which flatters it. Prefer another.")
    if discrete and result["effective_sample_size"] is None:
        caveats.append(
            "The log has no propensities, so nothing checks that it holds all that the behaviour policy acted on."
        )
    if result["episodes"] < data.episodes:
        caveats.append(
            f"Only {result['episodes']:,} of the {data.episodes:,} episodes are used, to limit the memory."
        )
    return caveats
