"""Plays a saved policy in its env: to score it, or to record a dataset."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hvd_rl.actors.collector import Collector
from hvd_rl.actors.evaluation import EvaluationDriver
from hvd_rl.actors.games.collector import GameCollector
from hvd_rl.actors.games.evaluation import (
    SNAPSHOTS,
    GameEvaluation,
    Opponent,
    count_matches,
    self_play_evaluations,
)
from hvd_rl.actors.games.queues import Pieces
from hvd_rl.actors.policy_inputs import ActFunction, PolicyInputs
from hvd_rl.actors.pool import ActorPool, default_processes
from hvd_rl.actors.scores import episode_statistics, scored
from hvd_rl.cluster.devices import Placement
from hvd_rl.cluster.host import usable_cores
from hvd_rl.cluster.tensorflow_import import import_tensorflow
from hvd_rl.console import Console
from hvd_rl.datasets.formats.rlds.writer import write_rlds
from hvd_rl.datasets.spaces.reconcile import EnvFacts, PolicyFacts, reconcile
from hvd_rl.envs.objections import Objection
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.errors import InputError
from hvd_rl.serving.saved_run import SavedRun
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.randomness import seeds
from hvd_rl.specs.rows import NO_STEP, TERMINAL, Rows
from hvd_rl.specs.spaces import TaskSpec

if TYPE_CHECKING:
    from hvd_rl.networks.acting.policy import ActingPolicy

Evaluation = EvaluationDriver | GameEvaluation

_RECORD_STEPS = 1024  # between two looks for finished episodes
# Each env's last episode is cut short, so a short recording takes few envs.
_STEPS_PER_ENV = 2000


def score(run: SavedRun, player: SavedRun | None = None) -> dict[str, Any]:
    """Plays the run's evaluation episodes with its policy or with another run's, and returns their statistics."""
    player = player or run
    with _playing(run, run.config.evaluation.episodes, player=player) as (pool, policy):
        drivers: Iterable[Evaluation] = [_evaluation(run, pool, policy, player.config.evaluation.epsilon)]
        if run.config.self_play.snapshots:
            drivers = _self_play_drivers(run, pool, policy)
        return _statistics(run, pool, drivers) | {"updates": player.policy.updates}


def score_rule(run: SavedRun, make_rule: Callable[[TaskSpec], ActFunction]) -> dict[str, Any]:
    """Plays the same episodes by a rule, which is made for the env's own task."""
    with _pool(run, run.recipe(), run.config.evaluation.episodes) as pool:
        task, _ = pool.describe(threading.Event())
        pool.prepare(1, 0)
        return _statistics(run, pool, [_evaluation(run, pool, make_rule(task), epsilon=0)])


def score_against(run: SavedRun, opponent: SavedRun | Callable[[TaskSpec], ActFunction]) -> dict[str, Any]:
    """Plays a game of two against another run's policy or a rule, in either seat, and returns the statistics."""
    with _playing(run, run.config.evaluation.episodes, player=run) as (pool, policy):
        if isinstance(opponent, SavedRun):
            other = _policy_in(pool, opponent, run.claim_device(), Console())
            inputs = PolicyInputs(
                pool.player_count, pool.task, opponent.policy.frame_stack, other.network.state_size
            )
            if other.network.recurrent:
                inputs.use_recurrent_state(other.network.state_size)
            baseline = Opponent("baseline", other, opponent.config.evaluation.epsilon, inputs)
        else:
            baseline = Opponent("baseline", opponent(pool.task), epsilon=0)
        driver = _game_evaluation(run, pool, policy, run.config.evaluation.epsilon, opponent=baseline)
        return _statistics(run, pool, [driver]) | {"updates": run.policy.updates}


def _evaluation(run: SavedRun, pool: ActorPool, act: ActFunction, epsilon: float) -> Evaluation:
    if pool.task.seats:
        return _game_evaluation(run, pool, act, epsilon)
    settings = run.config.evaluation
    return EvaluationDriver(
        pool, act, range(settings.episodes), epsilon, settings.max_episode_steps, run.config.seed
    )


def _game_evaluation(
    run: SavedRun,
    pool: ActorPool,
    act: ActFunction,
    epsilon: float,
    numbers: Sequence[int] | None = None,
    opponent: Opponent | None = None,
) -> GameEvaluation:
    settings = run.config.evaluation
    numbers = range(settings.episodes) if numbers is None else numbers
    return GameEvaluation(pool, act, numbers, epsilon, settings.max_episode_steps, run.config.seed, opponent)


def _self_play_drivers(run: SavedRun, pool: ActorPool, policy: "ActingPolicy") -> Iterator[GameEvaluation]:
    settings = run.config.evaluation
    earlier = _policy_in(pool, run, run.claim_device(), Console())

    def snapshot(step: int) -> Opponent:
        earlier.network.load_state_dict(
            run.policy.snapshots[step], f"{run.path}: the snapshot of step {step:,}"
        )
        return Opponent(SNAPSHOTS, earlier, settings.epsilon)

    evaluation = functools.partial(_game_evaluation, run, pool, policy, settings.epsilon)
    snapshots = [functools.partial(snapshot, step) for step in run.policy.snapshots]
    return self_play_evaluations(evaluation, range(settings.episodes), policy, snapshots)


def _statistics(run: SavedRun, pool: ActorPool, drivers: Iterable[Evaluation]) -> dict[str, Any]:
    played = []
    for driver in drivers:
        pool.run(driver, threading.Event())
        played += driver.episodes
    episodes = sorted(scored(played))
    statistics = episode_statistics(episodes, run.config.env.info_metrics)
    matches = count_matches(sorted(played))
    return {
        "eval_return": statistics.pop("return"),
        **statistics,
        "episodes": len(episodes),
        "returns": [episode.score for episode in episodes],
        **({"matches": matches} if matches else {}),
    }


def record(
    run: SavedRun, out: Path, steps: int, epsilon: float, show: Callable[[float], None]
) -> list[float]:
    """Writes exactly `steps` transitions as an RLDS dataset. Returns the scores of the episodes that ended."""
    scores: list[float] = []
    seed = int(seeds(run.config.seed, "recording")[0])

    def constant_epsilon(step_numbers: np.ndarray) -> np.ndarray:
        return np.full(step_numbers.shape, epsilon)

    with _playing(run, max(1, steps // _STEPS_PER_ENV), player=run, recording=True) as (pool, act):
        # Steps go to envs by id modulo their number, and these ids are consecutive.
        env_count = len(pool.ids)

        games = None
        if pool.task.seats:  # Each agent's episode becomes one of the dataset.
            games = GameCollector(
                pool, act, env_count, constant_epsilon, seed, Pieces(steps, at_episode_end=True)
            )

        def rounds() -> Iterator[tuple[np.ndarray, Rows]]:
            for start in range(0, steps, _RECORD_STEPS):
                round_steps = range(start, min(start + _RECORD_STEPS, steps))
                collector = (
                    games.begin_round(round_steps)
                    if games
                    else Collector(pool, act, round_steps, env_count, constant_epsilon, seed)
                )
                pool.run(collector, threading.Event())
                scores.extend(episode.score for episode in collector.episodes)
                show(round_steps.stop / steps)
                yield collector.rows()

        write_rlds(out, _episodes(rounds(), pool.task), pool.task, frame_stack=run.policy.frame_stack)
    return scores


def _pool(run: SavedRun, recipe: EnvRecipe, envs: int) -> contextlib.closing[ActorPool]:
    """Starts at most this many envs. They are numbered after those that a job on this run may be training with."""
    config = run.config
    env_ids = range(config.actors.envs, config.actors.envs + min(envs, config.actors.envs))
    processes = config.actors.processes or default_processes(recipe, len(env_ids), usable_cores())
    actors = config.actors.model_copy(update={"python": run.revealed(config.actors.python, "actors.python")})
    return contextlib.closing(ActorPool(recipe, env_ids, processes, config.seed, actors))


@contextlib.contextmanager
def _playing(
    run: SavedRun, envs: int, *, player: SavedRun, recording: bool = False
) -> Iterator[tuple[ActorPool, "ActingPolicy"]]:
    """Starts the run's envs, and yields them with the function by which the `player`'s policy chooses actions."""
    recipe = run.recipe().giving(player.policy.task.observation.features)
    console = Console()
    with _pool(run, recipe, envs) as pool:
        placement = run.claim_device()
        import_tensorflow()  # while the envs start
        pool.describe(threading.Event())
        _heed(pool.objections, run, console)
        policy = _policy_in(pool, player, placement, console, recording=recording)
        pool.prepare(player.policy.frame_stack, policy.network.state_size)
        if policy.network.recurrent:
            pool.policy_inputs.use_recurrent_state(policy.network.state_size)
        try:
            yield pool, policy
        finally:
            for warning in pool.warnings:
                console.warn(warning)


def _policy_in(
    pool: ActorPool, player: SavedRun, placement: Placement, console: Console, *, recording: bool = False
) -> "ActingPolicy":
    """Returns the player's policy, once it is known to fit the pool's envs."""
    # These import TensorFlow, which may happen only once the device is claimed.
    from hvd_rl.networks.acting.policy import ActingPolicy, acting_device, samples_in_evaluation
    from hvd_rl.networks.torsos import network_name

    config = player.config
    device = acting_device(config, placement, network_name(config.agent, player.policy.task.observation))
    with import_tensorflow().device(device):
        network = player.network()
    task = _task_in_env(player, EnvFacts(pool.task, pool.recipe.name), console)
    explore = not network.has_q_values if recording else samples_in_evaluation(config, network)
    if config.evaluation.sample and network.has_q_values and not explore:
        console.warn(
            f"{config.place('evaluation.sample')} has no effect: {config.agent.name} does not use it."
        )
    # How a plug-in's own `act` draws is unknown, and a Box's greedy or clipped action has no density.
    built_in_act = type(network.agent).act.__module__.startswith("hvd_rl.agents.")
    propensities = recording and (built_in_act or not explore) and not task.action.box
    return ActingPolicy(network, device, explore=explore, seed=config.seed, propensities=propensities)


def _heed(objections: Iterable[Objection], run: SavedRun, console: Console) -> None:
    """Refuses an env that training would refuse, unless it is the one that the policy was trained with."""
    for objection in objections:
        if objection.only_with_replay:
            continue
        if run.has_other_env:
            raise InputError(objection.text)
        console.warn(objection.as_warning)


def _task_in_env(run: SavedRun, env: EnvFacts, console: Console) -> TaskSpec:
    """Returns the task that the run's policy has in the env. Raises an InputError if it does not fit."""
    policy = PolicyFacts(
        weights_task=run.policy.task,
        name=f"The policy of {run.path}",
        only_plays=True,
        learned_normalized=run.config.dataset.actions_normalized,
    )
    reconciled = reconcile(env, None, policy)
    for warning in reconciled.warnings:
        console.warn(warning)
    return reconciled.task


def _episodes(rounds: Iterable[tuple[np.ndarray, Rows]], task: TaskSpec) -> Iterator[Episode]:
    """Yields the episodes in rounds of rows, numbered in the order in which they end."""
    numbers = itertools.count()
    for pieces in _pieces_by_episode(rounds):
        rows = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
        if len(rows["kind"]) > 1:  # the first row is only an observation
            yield _episode(next(numbers), rows, task)


def _pieces_by_episode(rounds: Iterable[tuple[np.ndarray, Rows]]) -> Iterator[list[Rows]]:
    """Yields the rows of each episode, in one piece for each round. A round comes with the env of each row."""
    unfinished: dict[int, list[Rows]] = {}
    for env_ids, rows in rounds:
        begins_episode = rows["kind"] == NO_STEP
        begins_env = np.diff(env_ids, prepend=-1) != 0
        starts = np.flatnonzero(begins_env | begins_episode)
        for start, stop in itertools.pairwise([*starts, len(env_ids)]):
            env_id = env_ids[start]
            if begins_episode[start] and env_id in unfinished:
                yield unfinished.pop(env_id)
            piece = {name: column[start:stop] for name, column in rows.items()}
            unfinished.setdefault(env_id, []).append(piece)
    yield from unfinished.values()


def _episode(number: int, rows: Rows, task: TaskSpec) -> Episode:
    terminated = bool(rows["kind"][-1] == TERMINAL)
    spec = task.action
    stored = rows["action"][1:]
    return Episode(
        id=number,
        observations=tuple(rows[field.name] for field in task.observation.fields),
        actions=spec.join(spec.part_values(stored)) if spec.parts else spec.env_values(stored),
        rewards=rows["reward"][1:],
        terminated=terminated,
        truncated=not terminated,
        masks=rows.get("mask"),
        propensities=rows["propensity"][1:] if "propensity" in rows else None,
    )
