"""A rank's actors. Their groups advance independently, and one that fails is restarted within a budget."""

import selectors
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from hvd_rl.actors import channel
from hvd_rl.actors.actor import Actor, ActorFailedError
from hvd_rl.actors.envs.recipe import EnvRecipe
from hvd_rl.actors.group import Group
from hvd_rl.config.settings import ActorSettings
from hvd_rl.errors import InputError, JobError
from hvd_rl.specs.randomness import seeds
from hvd_rl.specs.shares import share
from hvd_rl.specs.spaces import TaskSpec

_POLL_SECONDS = 0.1
_CLOSE_SECONDS = 1.0


class Driver(Protocol):
    """Decides what the envs do."""

    def orders(self, group: Group) -> np.ndarray | None:
        """The group's next orders, or None when it is done. Orders that an actor died on are asked again."""

    def receive(self, group: Group, rows: np.ndarray) -> None: ...


def default_processes(recipe: EnvRecipe, envs: int, cores: int) -> int:
    """Bundled games are quick, and leave half of the cores to the networks. A user's simulator may be slow."""
    return envs if recipe.names_code else max(1, cores // 2)


class ActorPool:
    """Starting it returns at once; `describe` waits for the envs."""

    def __init__(
        self, recipe: EnvRecipe, ids: range, processes: int, seed: int, settings: ActorSettings
    ) -> None:
        self.recipe, self._seed, self._settings = recipe, seed, settings
        count = min(processes, len(ids))
        parts = (share(len(ids), count, index) for index in range(count))
        self._ids = [ids[part.start : part.stop] for part in parts]
        self.groups: list[Group] = []
        self.restarts = 0
        self._running = threading.Lock()
        self._closing = False
        self._actors: dict[int, Actor] = {}
        for index in range(count):
            self._start(index, 0)

    @property
    def pids(self) -> list[int]:
        return [actor.pid for actor in self._actors.values()]

    def describe(self, cancel: threading.Event) -> tuple[TaskSpec, int]:
        """What the envs are, and how many frames are usually stacked for them. Call it once, first."""
        descriptions: list[dict[str, Any]] = []

        def failed(index: int, error: ActorFailedError) -> None:
            raise error.at_start(self.recipe, self._settings)

        def described(index: int, message: Any) -> bool:
            descriptions.append(message)
            return False

        self._listen(set(self._actors), described, failed, cancel)
        self._description = first = descriptions[0]
        if any(other != first for other in descriptions):
            raise InputError(f"{self.recipe.key}: the envs of {self.recipe.name} differ in their spaces.")
        self.task = TaskSpec.from_json(first["task"])
        self._report_dtype = channel.report_dtype(self.task, len(self.recipe.info_metrics))
        return self.task, first["frame_stack"]

    def stack_frames(self, frame_stack: int) -> None:
        self.groups = [Group(ids, self.task, frame_stack) for ids in self._ids]

    def run(self, driver: Driver, cancel: threading.Event) -> None:
        """Until the driver is done with every group. After a cancellation the pool can only be closed."""

        def proceed(index: int) -> bool:
            orders = driver.orders(self.groups[index])
            if orders is not None:
                self._actors[index].send(orders.tobytes())
            return orders is not None

        def heard(index: int, message: Any) -> bool:
            if isinstance(message, bytearray):
                rows = np.frombuffer(message, self._report_dtype)
                self.groups[index].observe(rows)
                driver.receive(self.groups[index], rows)
            elif message != self._description:
                raise JobError(f"{self.recipe.name} came back from a restart with different spaces.")
            return proceed(index)

        self._listen({index for index in self._actors if proceed(index)}, heard, self._restart, cancel)

    def _listen(
        self,
        waiting: set[int],
        heard: Callable[[int, Any], bool],
        failed: Callable[[int, ActorFailedError], None],
        cancel: threading.Event,
    ) -> None:
        """`heard` returns whether more is expected from that actor."""
        with self._running, selectors.PollSelector() as selector:
            for index in waiting:
                selector.register(self._actors[index].link.socket, selectors.EVENT_READ, index)
            while waiting:
                if cancel.is_set() or self._closing:
                    raise InterruptedError
                now = time.monotonic()  # before looking, so that our own slowness is never taken for a hang
                ready = {key.data for key, _ in selector.select(_POLL_SECONDS)}
                for index in ready | {index for index in waiting if self._actors[index].deadline < now}:
                    actor = self._actors[index]
                    try:
                        if index not in ready:
                            raise actor.hung()
                        message = actor.receive()
                    except ActorFailedError as error:
                        selector.unregister(actor.link.socket)
                        failed(index, error)
                        selector.register(self._actors[index].link.socket, selectors.EVENT_READ, index)
                        continue
                    if message is not None and not heard(index, message):
                        selector.unregister(actor.link.socket)
                        waiting.remove(index)

    def _restart(self, index: int, error: ActorFailedError) -> None:
        ids, group, allowed = self._ids[index], self.groups[index], self._settings.max_restarts
        who = f"The actor of env {ids[0]}" if len(ids) == 1 else f"The actor of envs {ids[0]} to {ids[-1]}"
        if self.restarts >= allowed:
            raise JobError(f"{who} {error}\nIt is not restarted: actors.max_restarts is {allowed}.")
        self.restarts += 1
        print(f"warning: {who} {error}\nRestart {self.restarts} of {allowed}.", file=sys.stderr, flush=True)
        self._actors.pop(index).kill()
        group.restarts += 1
        group.fresh = True
        self._start(index, group.restarts)

    def _start(self, index: int, restarts: int) -> None:
        seed = int(seeds(self._seed, "actor", self._ids[index][0], restarts)[0])
        self._actors[index] = Actor(self.recipe, self._ids[index], seed, self._settings)

    def close(self) -> None:
        """Lets the envs close themselves for a moment, then ends them."""
        self._closing = True
        with self._running:
            deadline = time.monotonic() + _CLOSE_SECONDS
            for actor in self._actors.values():
                actor.ask_to_close()
            while self._actors:
                self._actors.popitem()[1].kill(max(0.0, deadline - time.monotonic()))
