"""A rank's share of the job's envs: the actors that train, and those that evaluate."""

import contextlib
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hvd_rl.actors.pool import ActorPool, default_processes
from hvd_rl.agents.registry import make_agent
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.cluster.host import cores_per_rank
from hvd_rl.config.settings import Config
from hvd_rl.console import Console
from hvd_rl.datasets.spaces.task_matching import describe_actions, require_same_task
from hvd_rl.envs.action_spaces import lacks_bounds
from hvd_rl.envs.from_config import env_recipe
from hvd_rl.envs.objections import Objection
from hvd_rl.errors import InputError
from hvd_rl.specs.shares import share
from hvd_rl.specs.spaces import ActionSpec, Feature, TaskSpec


class EnvFindings(NamedTuple):
    """What the actors have found out about the envs, besides their task."""

    usual_frame_stack: int
    objections: list[Objection]


def objections_to_training(
    config: Config, action: ActionSpec, found: Iterable[Objection], policy_action: ActionSpec | None = None
) -> list[Objection]:
    """Returns the reasons to refuse a new run in an env with these actions. `found` are the actors' objections.

    `policy_action` is the range that the policy acts in, which may be that of the log it has learned from.
    """
    replays = config.online and not make_agent(config.agent).sampler.on_policy
    objections = [objection for objection in found if replays or not objection.only_with_replay]
    is_unbounded = lacks_bounds(action) and lacks_bounds(policy_action or action)
    if config.online and is_unbounded and not config.env.action_bounds:
        recipe = env_recipe(config)
        objections.append(
            Objection(
                f"{recipe.key}: {recipe.name} has {describe_actions(action)}. Without real, finite bounds "
                "nothing tells an agent what size of action to try. Set env.action_bounds to the least and the "
                "greatest action worth trying, as in 'env.action_bounds=[0,2000]'. Each side may be a list, with "
                "a number for each element."
            )
        )
    return objections


def takes_turns(config: Config, local_ranks: int, *, found_quick: bool = False) -> bool:
    """Returns whether a rank on the CPU should act after its updates, and not during them. No result depends on it.

    With one core, a bundled game has no idle time to fill. And each time that it interrupted the learner, every
    other rank would wait. A user's code may well sleep, or wait for a server, unless a trial has found it quick.
    """
    runs_users_code = config.env.given and bool(env_recipe(config).code)
    return cores_per_rank(local_ranks) == 1 and (found_quick or not runs_users_code)


class Envs(contextlib.ExitStack):
    """Starts this rank's actor pools, and closes them when its `with` block ends.

    The actors start in the background, so that they make their envs while TensorFlow loads. `rank` and `size` count
    the ranks that have envs, and `local_size` all on this host. `features` are those of a policy from a table.
    """

    def __init__(
        self, config: Config, rank: int, size: int, local_size: int, features: Sequence[Feature] = ()
    ) -> None:
        super().__init__()
        total_envs = config.actors.envs
        if config.online and total_envs < size:
            raise InputError(
                f"{config.place('actors.envs')}: {total_envs} envs cannot be shared among {size} ranks."
            )
        self._config = config
        self._features = features
        self._cores = config.cluster.threads or cores_per_rank(local_size)
        self._wanted_processes: int | None = None
        if config.actors.processes:
            self._wanted_processes = max(1, len(share(config.actors.processes, size, rank)))

        # The job's numbers of this rank's training envs, and of its evaluation episodes.
        self.ids = share(total_envs, size, rank) if config.online else range(0)
        self.episodes = share(config.evaluation.episodes if config.env.given else 0, size, rank)
        # A rank evaluates in as many envs as its share of `actors.envs`, at least one, and no more than it has
        # episodes. They are numbered after the training envs, so that no two envs of a job share a number.
        evaluation_share = share(max(total_envs, size), size, rank)[: len(self.episodes)]
        evaluation_ids = range(total_envs + evaluation_share.start, total_envs + evaluation_share.stop)

        self.training = self._start_pool(self.ids, evaluation=False)
        self.evaluation = self._start_pool(evaluation_ids, evaluation=True)
        self.pools = [pool for pool in (self.training, self.evaluation) if pool]

    def _start_pool(self, ids: range, *, evaluation: bool) -> ActorPool | None:
        if not ids:
            return None
        recipe = env_recipe(self._config, evaluation=evaluation).giving(self._features)
        processes = self._wanted_processes or default_processes(recipe, len(ids), self._cores)
        pool = ActorPool(recipe, ids, processes, self._config.seed, self._config.actors)
        self.callback(pool.close)
        return pool

    def describe(self, coordinator: Coordinator) -> tuple[TaskSpec, EnvFindings] | None:
        return describe_envs(self._config, self.pools, coordinator)

    def pass_on_warnings(self, coordinator: Coordinator, console: Console) -> None:
        """Says what the actors have noticed about their envs, once for the job. All ranks call this together."""
        for warnings in coordinator.ranks.gather(self.warnings):
            for warning in warnings:
                console.warn(warning)

    def prepare(self, frame_stack: int, state_size: int = 0) -> None:
        """Readies the pools for a policy with this frame stack and this size of recurrent state."""
        for pool in self.pools:
            pool.prepare(frame_stack, state_size)

    @property
    def pids(self) -> list[int]:
        return [pid for pool in self.pools for pid in pool.pids]

    @property
    def found_quick(self) -> bool:
        return self.training is not None and self.training.found_quick

    @property
    def restarts(self) -> int:
        return sum(pool.restarts for pool in self.pools)

    @property
    def warnings(self) -> list[str]:
        """What the actors have noticed about their envs."""
        return list(dict.fromkeys(warning for pool in self.pools for warning in pool.warnings))


class EnvStarter:
    """Starts a rank's envs on a guess of their settings, and again only if that was wrong."""

    def __init__(self, held: contextlib.ExitStack) -> None:
        held.callback(self.close)
        self._envs: Envs | None = None
        self._arguments: tuple[object, ...] = ()

    def start(
        self, config: Config, rank: int, size: int, local_size: int, features: Sequence[Feature]
    ) -> Envs:
        arguments = (config, rank, size, local_size, tuple(features))
        if self._envs is None or arguments != self._arguments:
            self.close()
            self._envs = Envs(*arguments)
            self._arguments = arguments
        return self._envs

    @property
    def found_quick(self) -> bool:
        """It does not wait for a trial, which is nearly always over by the time that TensorFlow has loaded."""
        return self._envs is not None and self._envs.found_quick

    def close(self) -> None:
        if self._envs:
            self._envs.close()
            self._envs = None


def describe_envs(
    config: Config, pools: Sequence[ActorPool], coordinator: Coordinator
) -> tuple[TaskSpec, EnvFindings] | None:
    """Waits for the envs, and returns their task and what else is known of them, or None if the job has no env.

    All ranks call this together, so one that has no pool itself learns the task too.
    """
    local_description = coordinator.run_in_background(lambda: _describe_pools(pools, coordinator))
    descriptions = set(coordinator.ranks.gather(local_description)) - {None}
    if not descriptions:
        return None
    if len(descriptions) > 1:
        coordinator.fail(InputError(f"The envs of {env_recipe(config).name} differ in their spaces by rank."))
    task_json, frame_stack = json.loads(descriptions.pop())
    local_objections = list(dict.fromkeys(objection for pool in pools for objection in pool.objections))
    by_rank = coordinator.ranks.gather(local_objections)
    objections = dict.fromkeys(Objection(*fields) for of_rank in by_rank for fields in of_rank)
    return TaskSpec.from_json(task_json), EnvFindings(frame_stack, list(objections))


def _describe_pools(pools: Sequence[ActorPool], coordinator: Coordinator) -> str | None:
    """Returns the task and the frame stack as a JSON text. Raises InputError if evaluation has other spaces."""
    if not pools:
        return None
    task, frame_stack = pools[0].describe(coordinator.cancel)
    for evaluation_pool in pools[1:]:
        evaluation_task, _ = evaluation_pool.describe(coordinator.cancel)
        require_same_task(task, evaluation_task, ("The env", "with evaluation.env_kwargs it"))
    return json.dumps([task.to_json(), frame_stack])
