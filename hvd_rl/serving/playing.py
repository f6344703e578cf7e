"""Plays a saved policy in its env: to score it, or to record a dataset."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hvd_rl.actors.collector import Collector
from hvd_rl.actors.latest import ActFunction
from hvd_rl.actors.pool import ActorPool, default_processes
from hvd_rl.actors.scores import episode_statistics
from hvd_rl.actors.trial import Trial
from hvd_rl.cluster.host import usable_cores
from hvd_rl.cluster.tensorflow_import import import_tensorflow
from hvd_rl.console import Console
from hvd_rl.datasets.formats.rlds_writer import write_rlds
from hvd_rl.datasets.spaces.task_matching import acting_within, require_same_task
from hvd_rl.serving.saved_run import SavedRun
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.randomness import seeds
from hvd_rl.specs.rows import NO_STEP, TERMINAL, Rows
from hvd_rl.specs.spaces import TaskSpec

_RECORD_STEPS = 1024  # between two looks for finished episodes
# Each env's last episode is cut short, so a short recording takes few envs.
_STEPS_PER_ENV = 2000


@contextlib.contextmanager
def _playing(run: SavedRun, envs: int, *, recording: bool = False) -> Iterator[tuple[ActorPool, ActFunction]]:
    """Envs are numbered as in evaluation, after those that a job on this run may be training with."""
    config, recipe = run.config, run.recipe()
    ids = range(config.actors.envs, config.actors.envs + min(envs, config.actors.envs))
    processes = config.actors.processes or default_processes(recipe, len(ids), usable_cores())
    with contextlib.closing(ActorPool(recipe, ids, processes, config.seed, config.actors)) as pool:
        placement = run.claim_device()
        from hvd_rl.networks.acting.policy import ActingPolicy, acting_device, samples_in_evaluation
        from hvd_rl.networks.torsos import network_name

        device = acting_device(config, placement, network_name(config.agent, run.policy.task.observation))
        with import_tensorflow().device(device):
            network = run.network()
        task, _ = pool.describe(threading.Event())
        console = Console()
        if not config.dataset.actions_normalized:  # or else a policy that never met the env acts in [-1, 1]
            task = replace(task, action=acting_within(run.policy.task.action, task.action, console.warn))
        require_same_task(run.policy.task, task, (f"The policy of {run.path}", recipe.name))
        pool.prepare(run.policy.frame_stack, network.state_size)
        if network.recurrent:
            pool.latest.remember(network.state_size)
        explore = not network.has_q_values if recording else samples_in_evaluation(config, network)
        if config.evaluation.sample and network.has_q_values and not explore:
            console.warn(
                f"{config.place('evaluation.sample')} has no effect: {config.agent.name} does not use it."
            )
        # How a plug-in's own `act` draws is unknown, and a Box's greedy or clipped action has no density.
        known = not explore or type(network.agent).act.__module__.startswith("hvd_rl.agents.")
        logs = recording and known and not task.action.low
        try:
            yield pool, ActingPolicy(network, device, explore=explore, seed=config.seed, propensities=logs)
        finally:
            for text in pool.warnings:
                console.warn(text)


def score(run: SavedRun) -> dict[str, Any]:
    config, settings = run.config, run.config.evaluation
    with _playing(run, settings.episodes) as (pool, choose):
        trial = Trial(
            pool, choose, range(settings.episodes), settings.epsilon, settings.max_episode_steps, config.seed
        )
        pool.run(trial, threading.Event())
    episodes = sorted(trial.episodes)
    statistics = episode_statistics(episodes, config.env.info_metrics)
    return {
        "eval_return": statistics.pop("return"),
        **statistics,
        "episodes": len(episodes),
        "returns": [episode.score for episode in episodes],
        "updates": run.policy.updates,
    }


def record(
    run: SavedRun, out: Path, steps: int, epsilon: float, show: Callable[[float], None]
) -> list[float]:
    """Writes exactly `steps` transitions. Returns the scores of the episodes that ended."""
    scores: list[float] = []
    seed = int(seeds(run.config.seed, "recording")[0])
    with _playing(run, max(1, steps // _STEPS_PER_ENV), recording=True) as (pool, choose):
        # Steps go to envs by id modulo their number, and these ids are consecutive.
        envs = len(pool.ids)

        def rounds() -> Iterator[tuple[np.ndarray, Rows]]:
            for start in range(0, steps, _RECORD_STEPS):
                part = range(start, min(start + _RECORD_STEPS, steps))
                collection = Collector(pool, choose, part, envs, lambda s: np.full(s.shape, epsilon), seed)
                pool.run(collection, threading.Event())
                scores.extend(episode.score for episode in collection.episodes)
                show(part.stop / steps)
                yield collection.rows()

        write_rlds(out, _episodes(rounds(), pool.task), pool.task, frame_stack=run.policy.frame_stack)
    return scores


def _episodes(rounds: Iterator[tuple[np.ndarray, Rows]], task: TaskSpec) -> Iterator[Episode]:
    open_pieces: dict[int, list[Rows]] = {}
    number = 0

    def close(env: int) -> Iterator[Episode]:
        nonlocal number
        pieces = open_pieces.pop(env, [])
        if sum(len(piece["kind"]) for piece in pieces) > 1:
            yield _episode(
                number, {name: np.concatenate([p[name] for p in pieces]) for name in pieces[0]}, task
            )
            number += 1

    for ids, rows in rounds:
        starts = np.flatnonzero((np.diff(ids, prepend=-1) != 0) | (rows["kind"] == NO_STEP))
        for start, stop in zip(starts, [*starts[1:], len(ids)], strict=True):
            if rows["kind"][start] == NO_STEP:
                yield from close(ids[start])
            open_pieces.setdefault(ids[start], []).append({name: c[start:stop] for name, c in rows.items()})
    for env in list(open_pieces):
        yield from close(env)


def _episode(number: int, rows: Rows, task: TaskSpec) -> Episode:
    terminated = bool(rows["kind"][-1] == TERMINAL)
    observations = tuple(rows[field.name] for field in task.observation.fields)
    actions = task.action.own_values(rows["action"][1:])
    ends, masks = (terminated, not terminated), rows.get("mask")
    propensities = rows["propensity"][1:] if "propensity" in rows else None
    return Episode(number, observations, actions, rows["reward"][1:], *ends, masks, propensities=propensities)
