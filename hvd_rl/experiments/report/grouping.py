"""Sorts runs into tasks, and a task's runs into variants whose runs differ only in their seed."""

import itertools
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hvd_rl.agents.unused_settings import unused_keys
from hvd_rl.config.keys import OPEN_KEYS, flatten, is_agent_key, open_key_of
from hvd_rl.config.settings import Config
from hvd_rl.experiments.report.runs import Run
from hvd_rl.experiments.report.short_paths import shorten_paths

ShownSettings = dict[str, str]  # by dotted key, the value as the page shows it
_LabelKeys = dict[str, list[str]]  # by agent
_UNSET = "not set"
_UNUSED = "not used"
_CHANGES_KEY = "changes"

# In these lists, a name stands for every key that begins with it.
# These keys say how a job was hosted and watched, and not what it learned or how it was scored.
_INCIDENTAL_KEYS = (
    "seed",
    "checkpoint.",
    "cluster.",
    "tracking.",
    "evaluation.every_",
    "env.info_metrics",
    "train.max_seconds",
    "replay.device",
    "actors.processes",
    "actors.python",
    "actors.timeout_seconds",
    "actors.max_restarts",
    "dataset.cache_folder",
    "dataset.memory_budget_gb",
)
_ENV_OPTION_KEYS = ("env.kwargs.", "env.max_episode_steps", "evaluation.env_kwargs.")

_RETURN_METRICS = ("train/return", "train/new_return", "eval/return")


@dataclass
class Variant:
    """The runs of one task that have the same settings, in the order of their seeds."""

    label: str  # tells it from the other variants of its task
    label_across_tasks: str  # is the same for the variants of other tasks that correspond to it
    settings: ShownSettings
    runs: list[Run] = field(default_factory=list)

    @property
    def scores(self) -> list[float]:
        return [run.score for run in self.runs if run.score is not None]

    @property
    def scored_after(self) -> str:
        """The length of the scored runs, such as `2,400 steps` or `500 to 800 updates`."""
        counter, unit = ("env_steps", "steps") if self.runs[0].config.online else ("updates", "updates")
        lengths = [run.last(counter) or 0 for run in self.runs if run.score is not None]
        ends = dict.fromkeys([f"{min(lengths):,.0f}", f"{max(lengths):,.0f}"])
        return f"{' to '.join(ends)} {unit}"


@dataclass
class Task:
    """The runs whose scores can be compared: those on one env and, if they are offline, on one dataset."""

    name: str
    variants: list[Variant]
    repeats: list[Run]  # a seed's second run is no new evidence, so it is only listed

    @property
    def runs(self) -> list[Run]:
        return [run for variant in self.variants for run in variant.runs]

    def range_of(self, metric: str) -> tuple[float, float]:
        """Returns the lowest and highest value that any run has seen.

        For a return, all kinds of return count, in training and in evaluation, and single episodes too.
        """
        metrics = _RETURN_METRICS if metric in _RETURN_METRICS else (metric,)
        seen = [float(value) for run in self.runs for name in metrics for value in run.values(name)]
        if metric in _RETURN_METRICS:
            seen += [score for variant in self.variants for score in variant.scores]
            seen += [score for run in self.runs for score in run.episode_returns]
        return min(seen), max(seen)


class _Member(NamedTuple):
    """A run of a task, with the settings that decide its variant."""

    run: Run
    settings: ShownSettings


def group(runs: Sequence[Run], swept_keys: Sequence[str], *, compare_envs: bool = False) -> list[Task]:
    """Returns the tasks of these runs.

    Labels name the `swept_keys` in preference to others. With `compare_envs`, an env's options make variants of
    one task, and not tasks.
    """
    split = [_split_settings(run, compare_envs) for run in runs]
    shorten_paths([settings for pair in split for settings in pair])
    members_by_task: dict[str, list[_Member]] = {}
    for run, (task_settings, variant_settings) in zip(runs, split, strict=True):
        task_json = json.dumps(task_settings, sort_keys=True)
        members_by_task.setdefault(task_json, []).append(_Member(run, variant_settings))
    memberships = list(members_by_task.values())
    for members in memberships:
        _add_ranks(members)
        _add_changed_digests(members)

    keys_across_tasks = _label_keys(memberships, swept_keys)
    names = _task_names([json.loads(task_json) for task_json in members_by_task])
    tasks = [
        _make_task(name, members, _label_keys([members], swept_keys), keys_across_tasks)
        for name, members in zip(names, memberships, strict=True)
    ]
    labels = labels_of(tasks)
    for task in tasks:
        task.variants.sort(key=lambda variant: labels.index(variant.label_across_tasks))
    return tasks


def labels_of(tasks: Sequence[Task]) -> list[str]:
    """Returns every variant's label across tasks once, in the order of first appearance."""
    return list(dict.fromkeys(variant.label_across_tasks for task in tasks for variant in task.variants))


def differing_keys(all_settings: Sequence[ShownSettings]) -> list[str]:
    """Returns the keys that have several values among the settings that use them."""
    keys = dict.fromkeys(key for settings in all_settings for key in settings)
    return [key for key in keys if _differs(key, all_settings)]


def _differs(key: str, all_settings: Sequence[ShownSettings]) -> bool:
    values_in_use = {settings.get(key, _UNSET) for settings in all_settings} - {_UNUSED}
    return len(values_in_use) > 1


# A run's settings


def _split_settings(run: Run, compare_envs: bool) -> tuple[ShownSettings, ShownSettings]:
    """Returns the settings that decide the run's task, and those that decide its variant."""
    config = run.config
    values = flatten(config.model_dump(), run.name)
    values = {key: value for key, value in values.items() if not key.startswith(_INCIDENTAL_KEYS)}
    shown = {key: _as_text(value) for key, value in values.items() if value not in (None, {})}
    task_keys = _task_keys(config, compare_envs)
    task_settings = {key: text for key, text in shown.items() if key.startswith(task_keys)}

    # Asking a plug-in which keys it uses would run the user's code, which a report never does.
    unused = set() if config.agent.is_plug_in else unused_keys(config)
    shown |= {key: _UNUSED for key in values if (open_key_of(key) or key) in unused}
    shown |= {key: _UNUSED for key in sorted(unused) if is_agent_key(key) and key not in OPEN_KEYS}
    if run.changes:
        shown[_CHANGES_KEY] = run.changes
    return task_settings, {key: text for key, text in shown.items() if not key.startswith(task_keys)}


def _task_keys(config: Config, compare_envs: bool) -> tuple[str, ...]:
    keys = ["env.id", "env.factory"]
    if not compare_envs:
        keys += _ENV_OPTION_KEYS
    if not config.online:
        keys.append("dataset.path")
    return tuple(keys)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _add_ranks(members: list[_Member]) -> None:
    """Adds the number of ranks to each run's settings, because it changes the wall time.

    A run that has no summary yet is taken to have the ranks of another with its settings, or else of any other.
    """

    def ranks_of(member: _Member) -> int | None:
        if member.run.ranks:
            return member.run.ranks
        alike = [other.run for other in members if other.settings == member.settings]
        return next((run.ranks for run in alike if run.ranks), None)

    counts = [ranks_of(member) for member in members]
    fallback = next((count for count in counts if count), 1)
    for member, count in zip(members, counts, strict=True):
        member.settings["ranks"] = str(count or fallback)


def _add_changed_digests(members: list[_Member]) -> None:
    """Adds the digest of any data, code or variable that differs between two runs with the same settings.

    What a path or a `${env:NAME}` stands for has then changed, so those runs are no seeds of one variant.
    """
    changed = {
        name
        for first, second in itertools.combinations(members, 2)
        for name in first.run.digests.keys() & second.run.digests.keys()
        if first.run.digests[name] != second.run.digests[name] and first.settings == second.settings
    }
    for run, settings in members:
        settings.update({name: digest for name, digest in run.digests.items() if name in changed})


# Variants and their labels


def _label_keys(memberships: list[list[_Member]], swept_keys: Sequence[str]) -> _LabelKeys:
    """Returns, for each agent, a few keys that tell apart its variants in each of these tasks.

    A key is taken only if it differs among runs that use it and would otherwise share a label. So what follows
    from an agent's name is left out, and so is a key that another setting merely switches on.
    """
    settings_by_task = [[member.settings for member in members] for members in memberships]
    candidates = [*swept_keys, *(key for task in settings_by_task for key in differing_keys(task))]
    alike_by_agent: dict[str, list[list[ShownSettings]]] = {}
    for same_agent in _split_by("agent.name", settings_by_task):
        alike_by_agent.setdefault(same_agent[0]["agent.name"], []).append(same_agent)

    chosen: _LabelKeys = {agent: [] for agent in alike_by_agent}
    for agent, alike in alike_by_agent.items():
        for key in candidates:
            if any(_differs(key, same_label) for same_label in alike):
                chosen[agent].append(key)
                alike = _split_by(key, alike)
    return chosen


def _split_by(key: str, groups: list[list[ShownSettings]]) -> list[list[ShownSettings]]:
    """Splits each group into smaller ones, whose settings show the same value of the key."""
    smaller_groups: list[list[ShownSettings]] = []
    for all_settings in groups:
        by_value: dict[str | None, list[ShownSettings]] = {}
        for settings in all_settings:
            by_value.setdefault(_value_in_label(settings, key), []).append(settings)
        smaller_groups += by_value.values()
    return smaller_groups


def _value_in_label(settings: ShownSettings, key: str) -> str | None:
    return None if settings.get(key) == _UNUSED else settings.get(key)


def _label(settings: ShownSettings, label_keys: _LabelKeys) -> str:
    """Returns a text such as `c51, agent.atoms=21`. It leaves out the keys that are not set."""
    agent = settings["agent.name"]
    shown_keys = [key for key in label_keys[agent] if _value_in_label(settings, key) is not None]
    return ", ".join([agent, *(f"{key}={settings[key]}" for key in shown_keys)])


def _make_task(
    name: str, members: list[_Member], label_keys: _LabelKeys, keys_across_tasks: _LabelKeys
) -> Task:
    variants: dict[str, Variant] = {}
    for _, settings in members:
        label = _label(settings, label_keys)
        variants.setdefault(label, Variant(label, _label(settings, keys_across_tasks), settings))

    repeats = []
    by_seed_finished_first = sorted(
        members, key=lambda member: (member.run.config.seed, member.run.status != "finished")
    )
    for run, settings in by_seed_finished_first:
        variant = variants[_label(settings, label_keys)]
        if variant.runs and variant.runs[-1].config.seed == run.config.seed:
            repeats.append(run)
        else:
            variant.runs.append(run)
    return Task(name, list(variants.values()), repeats)


# The names of tasks


def _task_names(tasks: list[ShownSettings]) -> list[str]:
    """Returns short names, with only as much added as it takes to tell them apart."""
    names = []
    for task in tasks:
        short_name = _short_name(task)
        namesakes = [other for other in tasks if _short_name(other) == short_name]
        differences = [f"{key}={task[key]}" for key in differing_keys(namesakes) if key in task]
        names.append(", ".join([short_name, *differences]))
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]


def _short_name(task: ShownSettings) -> str:
    env = Path(task["env.factory"]).name if "env.factory" in task else task.get("env.id")
    if "dataset.path" not in task:
        return env or "unnamed"
    is_list = task["dataset.path"].startswith("[")
    dataset = "several datasets" if is_list else Path(task["dataset.path"]).name
    return f"{env}, offline from {dataset}" if env else f"offline from {dataset}"
