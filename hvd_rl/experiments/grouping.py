"""Sorts runs into tasks, and a task's runs into variants whose runs differ only in their seed."""

import itertools
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hvd_rl.config.keys import flatten
from hvd_rl.experiments.results import Result

Settings = dict[str, str]  # values as they are shown
_UNSET = "null"
# They say how a job was hosted and watched, and not what it learned or how it was scored.
_INCIDENTAL = (
    *(
        "seed",
        "checkpoint.",
        "cluster.",
        "evaluation.every_",
        "env.info_metrics",
        "train.max_seconds",
        "replay.device",
    ),
    *("actors.processes", "actors.python", "actors.timeout_seconds", "actors.max_restarts"),
    *("dataset.cache_folder", "dataset.memory_budget_gb"),
)
_OF_THE_ENV = ("env.id", "env.factory", "env.kwargs.", "env.max_episode_steps", "evaluation.env_kwargs.")


@dataclass
class Variant:
    label: str
    settings: Settings
    runs: list[Result] = field(default_factory=list)

    @property
    def scores(self) -> list[float]:
        return [run.score for run in self.runs if run.score is not None]


@dataclass
class Task:
    name: str
    variants: list[Variant]
    repeats: list[Result]  # a seed's second run is no new evidence, so it is only listed

    @property
    def runs(self) -> list[Result]:
        return [run for variant in self.variants for run in variant.runs]


def group(runs: Sequence[Result], swept_keys: Sequence[str]) -> list[Task]:
    """An offline run's task includes its dataset. Variants of different tasks are matched by label."""
    by_task: dict[str, list[tuple[Result, Settings]]] = {}
    for run in runs:
        task, settings = _split_settings(run)
        by_task.setdefault(json.dumps(task, sort_keys=True), []).append((run, settings))
    for members in by_task.values():
        _add_ranks(members)
        _add_sources(members)
    keys = _telling_keys([[settings for _, settings in members] for members in by_task.values()], swept_keys)
    names = _task_names([json.loads(task) for task in by_task])
    tasks = [_task(name, members, keys) for name, members in zip(names, by_task.values(), strict=True)]
    order = labels_of(tasks)
    for each in tasks:
        each.variants.sort(key=lambda variant: order.index(variant.label))
    return tasks


def labels_of(tasks: Sequence[Task]) -> list[str]:
    return list(dict.fromkeys(variant.label for task in tasks for variant in task.variants))


def differing_keys(all_settings: Sequence[Settings]) -> list[str]:
    keys = dict.fromkeys(key for settings in all_settings for key in settings)
    return [key for key in keys if len({settings.get(key, _UNSET) for settings in all_settings}) > 1]


def _split_settings(run: Result) -> tuple[Settings, Settings]:
    own = _OF_THE_ENV if run.config.online else (*_OF_THE_ENV, "dataset.path")
    flat = flatten(run.config.model_dump(), run.name)
    shown = {k: _text(v) for k, v in flat.items() if not k.startswith(_INCIDENTAL) and v not in (None, {})}
    task = {key: value for key, value in shown.items() if key.startswith(own)}
    return task, {key: value for key, value in shown.items() if key not in task}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _add_ranks(members: list[tuple[Result, Settings]]) -> None:
    """Ranks change the wall time. A run that has no summary yet is taken to have those of its like."""
    ranks = [
        run.ranks or next((other.ranks for other, same in members if other.ranks and same == settings), None)
        for run, settings in members
    ]
    usual = next(filter(None, ranks), 1)
    for (_, settings), count in zip(members, ranks, strict=True):
        settings["ranks"] = str(count or usual)


def _add_sources(members: list[tuple[Result, Settings]]) -> None:
    """Runs of the same settings are no seeds of one variant if the data or the code behind a path has changed."""
    changed = {
        name
        for (run, settings), (other, same) in itertools.combinations(members, 2)
        for name in run.sources.keys() & other.sources.keys()
        if run.sources[name] != other.sources[name] and same == settings
    }
    for run, settings in members:
        settings |= {name: digest for name, digest in run.sources.items() if name in changed}


def _telling_keys(tasks: list[list[Settings]], swept_keys: Sequence[str]) -> list[str]:
    """A few keys that tell apart the variants of every task. An agent's own parts follow from its name."""

    def distinct(keys: list[str]) -> int:
        return sum(len({tuple(settings.get(key) for key in keys) for settings in task}) for task in tasks)

    chosen = ["agent.name"]
    for key in [*swept_keys, *(key for task in tasks for key in differing_keys(task))]:
        if distinct([*chosen, key]) > distinct(chosen):
            chosen.append(key)
    return chosen


def _task(name: str, members: list[tuple[Result, Settings]], keys: list[str]) -> Task:
    variants: dict[str, Variant] = {}
    for _, settings in members:
        label = _label(settings, keys)
        variants.setdefault(label, Variant(label, settings))
    task = Task(name, list(variants.values()), [])
    for run, settings in sorted(
        members, key=lambda pair: (pair[0].config.seed, pair[0].status != "finished")
    ):
        runs = variants[_label(settings, keys)].runs
        (task.repeats if runs and runs[-1].config.seed == run.config.seed else runs).append(run)
    return task


def _label(settings: Settings, keys: list[str]) -> str:
    return ", ".join([settings["agent.name"], *(f"{key}={settings.get(key, _UNSET)}" for key in keys[1:])])


def _task_names(tasks: list[Settings]) -> list[str]:
    """Short names, with only as much added as it takes to tell them apart."""
    short = [_short_name(task) for task in tasks]
    names = []
    for name, task in zip(short, tasks, strict=True):
        keys = differing_keys([other for same, other in zip(short, tasks, strict=True) if same == name])
        names.append(", ".join([name, *(f"{key}={task.get(key, _UNSET)}" for key in keys)]))
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} ({index + 1})" for index, name in enumerate(names)]


def _short_name(task: Settings) -> str:
    env = Path(task["env.factory"]).name if "env.factory" in task else task.get("env.id")
    if "dataset.path" not in task:
        return env or "unnamed"
    dataset = "several datasets" if task["dataset.path"].startswith("[") else Path(task["dataset.path"]).name
    return f"{env}, offline from {dataset}" if env else f"offline from {dataset}"
