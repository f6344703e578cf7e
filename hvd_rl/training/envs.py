"""A rank's share of the job's envs: the actors that train, and those that evaluate."""

import contextlib
import itertools
import json
from typing import Any

from hvd_rl.actors.pool import ActorPool, default_processes
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.cluster.host import cores_per_rank
from hvd_rl.config.settings import Config
from hvd_rl.console import Console
from hvd_rl.datasets.spaces.task_matching import require_same_task
from hvd_rl.envs.from_config import env_recipe
from hvd_rl.errors import InputError
from hvd_rl.specs.shares import share
from hvd_rl.specs.spaces import TaskSpec


def takes_turns(config: Config, local_ranks: int) -> bool:
    """Returns whether a rank on the CPU should act after its updates, and not during them. No result depends on it.

    With one core, a bundled game has no idle time to fill. And each time that it interrupted the learner, every
    other rank would wait. A user's code may well sleep, or wait for a server.
    """
    runs_users_code = config.env.given and bool(env_recipe(config).code)
    return cores_per_rank(local_ranks) == 1 and not runs_users_code


class Envs(contextlib.ExitStack):
    """Actors start in the background, before TensorFlow has loaded."""

    def __init__(self, config: Config, rank: int, size: int, local_size: int) -> None:
        super().__init__()
        self._config, total = config, config.actors.envs
        if config.online and total < size:
            raise InputError(
                f"{config.place('actors.envs')}: {total} envs cannot be shared among {size} ranks."
            )
        self.ids = share(total, size, rank) if config.online else range(0)
        self.episodes = share(config.evaluation.episodes if config.env.given else 0, size, rank)
        # Evaluation envs are numbered after the training envs, so that no two envs of a job share an index.
        spare = share(max(total, size), size, rank)[: len(self.episodes)]
        wanted = config.actors.processes
        self._processes = wanted and max(1, len(share(wanted, size, rank)))
        self._cores = config.cluster.threads or cores_per_rank(local_size)
        self.training = self._start(self.ids, evaluation=False)
        self.evaluation = self._start(range(total + spare.start, total + spare.stop), evaluation=True)
        self._pools = [pool for pool in (self.training, self.evaluation) if pool]

    def _start(self, ids: range, *, evaluation: bool) -> ActorPool | None:
        if not ids:
            return None
        config, recipe = self._config, env_recipe(self._config, evaluation=evaluation)
        processes = self._processes or default_processes(recipe, len(ids), self._cores)
        pool = ActorPool(recipe, ids, processes, config.seed, config.actors)
        self.callback(pool.close)
        return pool

    def describe(self, coordinator: Coordinator) -> tuple[TaskSpec, int] | None:
        """The task and its usual frame stack; None if the job has no env."""

        def ask() -> list[Any]:
            found = [pool.describe(coordinator.cancel) for pool in self._pools]
            for task, _ in found[1:]:
                require_same_task(found[0][0], task, ("The env", "with evaluation.env_kwargs it"))
            return [json.dumps([task.to_json(), frames]) for task, frames in found[:1]]

        described = {
            text for own in coordinator.ranks.gather(coordinator.run_in_background(ask)) for text in own
        }
        if len(described) > 1:
            coordinator.fail(
                InputError(f"The envs of {env_recipe(self._config).name} differ in their spaces by rank.")
            )
        if not described:
            return None
        task, frames = json.loads(described.pop())
        return TaskSpec.from_json(task), frames

    def pass_on_warnings(self, coordinator: Coordinator, console: Console) -> None:
        """What the actors have noticed about their envs, once for the job. A collective."""
        own = list(dict.fromkeys(text for pool in self._pools for text in pool.warnings))
        for text in itertools.chain(*coordinator.ranks.gather(own)):
            console.warn(text)

    def prepare(self, frame_stack: int, state_size: int = 0) -> None:
        for pool in self._pools:
            pool.prepare(frame_stack, state_size)

    @property
    def pids(self) -> list[int]:
        return [pid for pool in self._pools for pid in pool.pids]

    @property
    def restarts(self) -> int:
        return sum(pool.restarts for pool in self._pools)
