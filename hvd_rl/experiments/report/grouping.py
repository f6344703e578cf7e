"""Sorts runs into tasks, and a task's runs into variants whose runs differ only in their seed."""

import itertools
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hvd_rl.agents.unused_settings import unused_keys
from hvd_rl.config.keys import OPEN_KEYS, flatten, is_agent_key, open_key_of
from hvd_rl.experiments.report.results import Result

Settings = dict[str, str]  # values as they are shown
_UNSET, _UNUSED = "null", "not used"
_CHANGES = "changes"
# They say how a job was hosted and watched, and not what it learned or how it was scored.
_INCIDENTAL = (
    *(
        "seed",
        "checkpoint.",
        "cluster.",
        "tracking.",
        "evaluation.every_",
        "env.info_metrics",
        "train.max_seconds",
        "replay.device",
    ),
    *("actors.processes", "actors.python", "actors.timeout_seconds", "actors.max_restarts"),
    *("dataset.cache_folder", "dataset.memory_budget_gb"),
)
ENV_SETTINGS = ("env.kwargs.", "env.max_episode_steps", "evaluation.env_kwargs.")
RETURNS = ("train/return", "train/new_return", "eval/return")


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

    def range_of(self, metric: str) -> tuple[float, float]:
        """The lowest and highest that any run has seen. For a return, single episodes and training count too."""
        names = RETURNS if metric in RETURNS else (metric,)
        seen = [float(value) for run in self.runs for name in names for value in run.curve(name, name)[1]]
        if metric in RETURNS:
            seen += [score for variant in self.variants for score in variant.scores]
            seen += [score for run in self.runs for score in run.episode_returns]
        return min(seen), max(seen)


def group(runs: Sequence[Result], swept_keys: Sequence[str], *, compare_envs: bool = False) -> list[Task]:
    """An offline run's task includes its dataset. Variants of different tasks are matched by label.

    With `compare_envs`, an env's settings make variants of one task, and not tasks.
    """
    by_task: dict[str, list[tuple[Result, Settings]]] = {}
    for run in runs:
        task, settings = _split_settings(run, compare_envs)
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
    """Among those that use them."""
    keys = dict.fromkeys(key for settings in all_settings for key in settings)
    return [
        key for key in keys if len({settings.get(key, _UNSET) for settings in all_settings} - {_UNUSED}) > 1
    ]


def _split_settings(run: Result, compare_envs: bool) -> tuple[Settings, Settings]:
    config = run.config
    own = (
        "env.id",
        "env.factory",
        *ENV_SETTINGS * (not compare_envs),
        *["dataset.path"] * (not config.online),
    )
    flat = {k: v for k, v in flatten(config.model_dump(), run.name).items() if not k.startswith(_INCIDENTAL)}
    shown = {key: _text(value) for key, value in flat.items() if value not in (None, {})}
    task = {key: value for key, value in shown.items() if key.startswith(own)}
    unused = set() if config.agent.is_plug_in else unused_keys(config)  # a report runs no code of the user's
    shown |= {key: _UNUSED for key in flat if (open_key_of(key) or key) in unused}
    shown |= {key: _UNUSED for key in sorted(unused) if is_agent_key(key) and key not in OPEN_KEYS}
    shown |= {_CHANGES: run.changes} if run.changes else {}
    return task, {key: value for key, value in shown.items() if not key.startswith(own)}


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
    used = [key for key in keys[1:] if settings.get(key) != _UNUSED and (key in settings or key != _CHANGES)]
    return ", ".join([settings["agent.name"], *(f"{key}={settings.get(key, _UNSET)}" for key in used)])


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
