"""Checks a config's env in real actors, so that `actors.python` applies and a crash or a hang is survived."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import psutil

from hvd_rl.actors.actor import Actor, ActorFailedError, Inheritance
from hvd_rl.cluster.host import free_memory_bytes, usable_cores
from hvd_rl.config.settings import Config
from hvd_rl.envs.from_config import env_recipe
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.errors import InputError, JobError, ReportedError
from hvd_rl.ops.env_advice import suggest_settings, warnings_about
from hvd_rl.specs.randomness import seeds
from hvd_rl.specs.spaces import TaskSpec

_CLOSE_SECONDS = 1.0


def check_env(config: Config, seconds: float) -> dict[str, Any]:
    """What `check-env --json` prints. What would end a training run is raised, as it would be there."""
    if not config.env.given:
        raise InputError("env.id: the config names no env to check. Set env.id or env.factory.")
    recipe, began = replace(env_recipe(config), in_lockstep=False), time.monotonic()
    with _actor(config, recipe, range(1), seconds) as (actor, description, is_vector):
        start_seconds = time.monotonic() - began
        seen = _played(actor, recipe)
        memory, children = _footprint(actor.pid)
        warnings = actor.warnings + _check_second_env(config, description)
    seen["vector"] = None
    if is_vector:
        with _actor(config, env_recipe(config), range(config.actors.envs), seconds / 2) as (actor, _, _):
            seen["vector"] = _played(actor, recipe)
            warnings += actor.warnings
    task, cores = TaskSpec.from_json(description["task"]), usable_cores()
    report = {"env": recipe.name, **seen, "masked": task.masked, "start_seconds": start_seconds}
    report |= {"actor_memory_mb": memory / 1e6, "child_processes": children, "cores": cores}
    return report | {
        "warnings": [*dict.fromkeys(warnings), *warnings_about(report, task, config)],
        "suggested": suggest_settings(report, config, free_memory_bytes() / 1e6),
    }


def _played(actor: Actor, recipe: EnvRecipe) -> dict[str, Any]:
    try:
        return actor.hear(starting=False)
    except ActorFailedError as error:
        raise JobError(f"{recipe.key}: while playing {recipe.name}, its actor {error}") from None


@contextlib.contextmanager
def _actor(
    config: Config, recipe: EnvRecipe, ids: range, probe_seconds: float = 0
) -> Iterator[tuple[Actor, dict[str, Any], bool]]:
    """An actor, its description, and whether its envs come from a vector env."""
    seed = int(seeds(config.seed, "actor", ids[0], 0)[0])
    actor = Actor(Inheritance(recipe, config.actors), ids, seed, probe_seconds=probe_seconds, scout=True)
    try:
        try:
            is_vector, description = actor.hear(starting=True)["vector"], actor.hear(starting=True)
        except ActorFailedError as error:
            raise error.at_start(recipe, config.actors) from None
        yield actor, description, is_vector
    finally:
        actor.ask_to_close()
        actor.kill(_CLOSE_SECONDS)


def _check_second_env(config: Config, first: dict[str, Any]) -> list[str]:
    """A job has many envs at once, and this finds those that claim the same port or lock. Returns its warnings."""
    evaluation = config.evaluation.episodes > 0
    if not evaluation and config.actors.envs == 1:
        return []
    changed = evaluation and bool(config.evaluation.env_kwargs)
    which = "The env with evaluation.env_kwargs" if changed else "A second env"
    recipe = replace(env_recipe(config, evaluation=evaluation), in_lockstep=False)
    index = config.actors.envs if evaluation else 1
    try:
        with _actor(config, recipe, range(index, index + 1)) as (actor, second, _):
            same = second == first
    except ReportedError as error:
        raise type(error)(
            f"{error}\n{which} failed like this while the first was running. If each env needs a port or a "
            "folder of its own, give the factory an env_index parameter."
        ) from None
    if not same:
        raise InputError(f"{env_recipe(config).key}: {which} has other spaces than the first.")
    return actor.warnings


def _footprint(pid: int) -> tuple[int, int]:
    """The resident bytes of an actor with all that its simulator started, and how many those are."""
    sizes = []
    with contextlib.suppress(psutil.Error):
        for process in [actor := psutil.Process(pid), *actor.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                sizes.append(process.memory_info().rss)
    return sum(sizes), len(sizes[1:])
