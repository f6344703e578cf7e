"""Judges saved policies on a log, with no env."""

from collections.abc import Sequence
from typing import Any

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
from hvd_rl.ope.verdict import FITS, judge
from hvd_rl.replay.offline_data import OfflineData, load_data
from hvd_rl.runs.config_file import read_config
from hvd_rl.runs.migrations import has_fingerprint
from hvd_rl.runs.summary_file import read_summary
from hvd_rl.serving.saved_run import SavedRun

_MAX_CELLS, _MAX_STATES = 60_000_000, 2_000_000  # the former of states * (features + actions)
_ORDER = ("better", "unknown", "worse")
# On its own training log, `better` needs held-out episodes to show a lift of this share of their 95% margin.
_CONFIRMATION = 0.4


def estimate_values(runs: Sequence[SavedRun], updates: int | None, console: Console) -> list[dict[str, Any]]:
    """Best first. Runs that read the log alike share the fits, so that chance moves their estimates alike."""
    for run in runs:
        if run.policy.task.action.counts:
            raise InputError(f"{run.path}: --dataset needs Discrete or Box actions.")
        if run.config.agent.memory != "none":
            raise InputError(
                f"{run.path}: its policy has memory, and --dataset judges only policies that act on single "
                "observations. Evaluate it in an env, such as with env.id=NAME."
            )
        if (gamma := run.config.agent.gamma) != runs[0].config.agent.gamma:
            raise InputError(
                f"{run.path} has agent.gamma {gamma:g}, and {runs[0].path} has {runs[0].config.agent.gamma:g}, so "
                "their returns do not compare. Evaluate them one at a time."
            )
    groups: dict[str, list[tuple[SavedRun, Network]]] = {}
    for run in runs:
        network, task = run.network(), run.policy.task
        own_features = sees_images(network.name, task.observation) and run.path
        reading = run.config.dataset.model_dump(exclude={"validation_fraction"})
        groups.setdefault(repr((task, network.frame_stack, reading, own_features)), []).append((run, network))
    results = [result for group in groups.values() for result in _estimate(group, updates, console)]
    return sorted(results, key=lambda result: (_ORDER.index(result["verdict"]), -result["lift"]))


def _estimate(
    group: list[tuple[SavedRun, Network]], updates: int | None, console: Console
) -> list[dict[str, Any]]:
    (first, network), runs = group[0], [run for run, _ in group]
    config, task, name = first.config, network.task, f"the policy of {first.path}"
    data = load_data(config.dataset, Coordinator(Ranks()), console, task, name, task, masks=task.masked)
    buffer, quantile = data.buffer(network.frame_stack), data.shard.arrays["quantile"]
    views = [
        LogView(
            own, buffer, epsilon=run.config.evaluation.epsilon, sample=samples_in_evaluation(run.config, own)
        )
        for run, own in group
    ]
    slots = episode_slots(buffer.arrays["kind"])
    width = views[0].features(slots[:1]).shape[1] + (len(group) + 3) * task.action.count
    share = min(_MAX_STATES, _MAX_CELLS / width) / len(slots)
    slots = slots[quantile[slots] <= max(share, quantile[slots].min())]
    rows = {name: buffer.arrays[name][slots] for name in ("kind", "action", "reward")}
    rows["features"] = views[0].features(slots)
    if "propensity" in data.shard.arrays:
        rows["propensity"] = data.shard.arrays["propensity"][slots]
    policies = np.stack([view.actions(slots) for view in views], axis=1)

    def judged(label: str, kept: Any, which: Any, fits: int) -> list[dict[str, Any]]:
        own = {name: column[kept] for name, column in rows.items()}
        steps, actions = LoggedSteps.of(own, policies[kept][:, which], task.action, config.agent.gamma)
        length, threads = updates or default_updates(steps), config.cluster.threads or usable_cores()
        with console.task(label) as show:
            return [
                result | {"updates": length} for result in judge(steps, actions, length, threads, show, fits)
            ]

    results = judged("fitted Q evaluation", slice(None), slice(None), FITS)
    for index, (run, result) in enumerate(zip(runs, results, strict=True)):
        seen = _share_trained_on(run, data)
        if seen and result["verdict"] == "better":
            unseen = quantile[slots] >= seen
            held_out = judged("held-out episodes", unseen, [index], FITS // 2)[0] if unseen.any() else None
            result |= _confirmation(held_out)
        result |= {"run": str(run.path), "caveats": _caveats(run, result, data, bool(seen))}
        try:
            write_estimate(run.path, run.policy.digest, data.dataset, run.config.evaluation, result)
        except InputError as error:
            console.warn(f"The estimate is not kept for `hvd-rl report`: {error}")
    return results


def _share_trained_on(run: SavedRun, data: OfflineData) -> float:
    """The quantile below which this log's episodes were the run's training data."""
    if not has_fingerprint(data.dataset, (read_summary(run.path) or {}).get("dataset_fingerprint")):
        return 0
    trained = read_config(run.path)
    fraction, held_out = trained.dataset.fraction, trained.dataset.validation_fraction
    splits = not trained.online and data.episodes * fraction * held_out >= 1
    return fraction * (1 - held_out * splits) / run.config.dataset.fraction


def _confirmation(held_out: dict[str, Any] | None) -> dict[str, Any]:
    """A policy that has learned a log's noise looks good on that log."""
    if held_out is None or held_out["lift_low"] is None:
        reason = (
            "The policy was trained on this log, and too few episodes were held out. Evaluate it on another."
        )
        return {"verdict": "unknown", "reason": reason}
    facts = {"held_out": {name: held_out[name] for name in ("lift", "lift_low", "lift_high", "episodes")}}
    if held_out["lift"] > _CONFIRMATION * (held_out["lift"] - held_out["lift_low"]):
        return facts
    reason = (
        f"The policy was trained on this log, and the {held_out['episodes']:,} held-out episodes do not confirm "
        "its lift. Evaluate it on another."
    )
    return facts | {"verdict": "unknown", "reason": reason}


def _caveats(run: SavedRun, result: dict[str, Any], data: OfflineData, seen: bool) -> list[str]:
    settings, discrete = run.config.evaluation, run.policy.task.action.discrete
    applies = {
        "The policy was trained on this same log, which flatters it. Prefer another.": seen,
        "The log has no propensities, so nothing checks that it holds all that the logger acted on.": (
            discrete and result["effective_sample_size"] is None
        ),
        f"Only {result['episodes']:,} of the {data.episodes:,} episodes are used, to limit the memory.": (
            result["episodes"] < data.episodes
        ),
        "The estimate is for the policy's best action: a Box's ignores evaluation.epsilon and sample.": (
            not discrete and (settings.epsilon or settings.sample)
        ),
    }
    return [text for text, holds in applies.items() if holds]
