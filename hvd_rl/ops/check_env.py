"""Checks a config's env in real actors, so that `actors.python` applies and a crash or a hang is survived."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import psutil

from hvd_rl.actors.actor import Actor, ActorFailedError, LaunchContext
from hvd_rl.agents.registry import make_agent
from hvd_rl.cluster.host import free_memory_bytes, usable_cores
from hvd_rl.config.settings import Config
from hvd_rl.datasets.spaces.reconcile import EnvFacts, PolicyFacts, reconcile
from hvd_rl.datasets.spaces.task_matching import describe_actions, presets_for
from hvd_rl.envs.from_config import env_recipe
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.errors import InputError, JobError, ReportedError
from hvd_rl.ops.env_advice import Report, suggest_settings, warnings_about
from hvd_rl.specs.randomness import seeds
from hvd_rl.specs.spaces import TaskSpec
from hvd_rl.training.envs import objections_to_training
from hvd_rl.training.warm_start import read_starting_policy

_CLOSE_SECONDS = 1.0


@dataclass(frozen=True)
class _StartedActor:
    """An actor that has made its envs, and what it said about them."""

    actor: Actor
    description: dict[str, Any]
    is_vector: bool


def check_env(config: Config, seconds: float) -> Report:
    """Returns what `check-env --json` prints. Whatever would end a training run is raised, as it would be there.

    One env is played for `seconds`, and a second is started beside it. A vector env is then played in full as well.
    """
    if not config.env.given:
        raise InputError("env.id: the config names no env to check. Set env.id or env.factory.")
    recipe = env_recipe(config)
    began = time.monotonic()
    with _start_actor(config, replace(recipe, in_lockstep=False), range(1), seconds) as first:
        start_seconds = time.monotonic() - began
        _require_trainable(config, first)
        measurements = _wait_for_measurements(first.actor, recipe)
        memory_bytes, child_processes = _memory_and_children(first.actor.pid)
        actor_warnings = first.actor.warnings + _check_second_env(config, first.description)

    vector_measurements = None
    if first.is_vector:
        with _start_actor(config, recipe, range(config.actors.envs), seconds / 2) as vector:
            _require_trainable(config, vector)
            vector_measurements = _wait_for_measurements(vector.actor, recipe)
            actor_warnings += vector.actor.warnings

    task = TaskSpec.from_json(first.description["task"])
    report = {
        "env": recipe.name,
        **measurements,
        "vector": vector_measurements,
        "masked": task.masked,
        "agents": list(task.seats),
        "start_seconds": start_seconds,
        "actor_memory_mb": memory_bytes / 1e6,
        "child_processes": child_processes,
        "cores": usable_cores(),
    }
    report["warnings"] = [*dict.fromkeys(actor_warnings), *warnings_about(report)]
    report["suggested"] = suggest_settings(report, config, free_memory_bytes() / 1e6)
    return report


@contextlib.contextmanager
def _start_actor(
    config: Config, recipe: EnvRecipe, env_ids: range, probe_seconds: float = 0
) -> Iterator[_StartedActor]:
    """Starts an actor with the seed that it would have in training, waits for its envs, and ends it afterwards."""
    restarts = 0
    seed = int(seeds(config.seed, "actor", env_ids[0], restarts)[0])
    actor = Actor(
        LaunchContext(recipe, config.actors), env_ids, seed, probe_seconds=probe_seconds, scout=True
    )
    try:
        try:
            is_vector = actor.wait_for_json(starting=True)["is_vector"]
            description = actor.wait_for_json(starting=True)
        except ActorFailedError as error:
            raise error.as_start_up_error(recipe, config.actors) from None
        yield _StartedActor(actor, description, is_vector)
    finally:
        actor.ask_to_close()
        actor.kill(grace_seconds=_CLOSE_SECONDS)


def _require_trainable(config: Config, started: _StartedActor) -> None:
    """Raises the InputError with which a new run in these envs would be refused."""
    env_task = TaskSpec.from_json(started.description["task"])
    action = env_task.action
    if not make_agent(config.agent).takes(action):
        raise InputError(
            f"{config.place(env_recipe(config).key)}: the env has {describe_actions(action)}, which "
            f"{config.agent.name} does not take. Use the preset {presets_for(action, online=config.online)}."
        )
    starting_policy = read_starting_policy(config)
    policy = PolicyFacts(
        weights_task=starting_policy.task if starting_policy else None, warm_started=bool(starting_policy)
    )
    task = reconcile(EnvFacts(env_task, collects=config.online), None, policy).task
    if objections := objections_to_training(config, action, started.actor.objections, task.action):
        raise InputError(objections[0].text)


def _wait_for_measurements(actor: Actor, recipe: EnvRecipe) -> dict[str, Any]:
    try:
        return actor.wait_for_json(starting=False)
    except ActorFailedError as error:
        raise JobError(f"{recipe.key}: while playing {recipe.name}, its actor {error}") from None


def _check_second_env(config: Config, first_description: dict[str, Any]) -> list[str]:
    """Starts another of the job's envs while the first runs, and returns its warnings.

    This finds envs that claim the same port or lock. It takes an evaluation env if the job has any.
    """
    evaluates = config.evaluation.episodes > 0
    if not evaluates and config.actors.envs == 1:
        return []
    has_other_kwargs = evaluates and bool(config.evaluation.env_kwargs)
    subject = "The env with evaluation.env_kwargs" if has_other_kwargs else "A second env"
    recipe = replace(env_recipe(config, evaluation=evaluates), in_lockstep=False)
    env_id = config.actors.envs if evaluates else 1
    try:
        with _start_actor(config, recipe, range(env_id, env_id + 1)) as second:
            same_spaces = second.description == first_description
    except ReportedError as error:
        raise type(error)(
            f"{error}\n{subject} failed like this while the first was running. If each env needs a port or a "
            "folder of its own, give the factory an env_index parameter."
        ) from None
    if not same_spaces:
        raise InputError(f"{recipe.key}: {subject} has other spaces than the first.")
    _require_trainable(config, second)
    return second.actor.warnings


def _memory_and_children(pid: int) -> tuple[int, int]:
    """Returns the resident bytes of an actor with all that its simulator started, and how many those are."""
    try:
        actor = psutil.Process(pid)
        processes = [actor, *actor.children(recursive=True)]
    except psutil.Error:
        return 0, 0
    resident_bytes = []
    for process in processes:
        with contextlib.suppress(psutil.Error):  # it may just have ended
            resident_bytes.append(process.memory_info().rss)
    return sum(resident_bytes), max(len(resident_bytes) - 1, 0)
