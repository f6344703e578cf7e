"""A rank's actors. They share the policy's calls, and one that fails is restarted within a budget."""

import math
import select
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, Protocol

import numpy as np

from hvd_rl.actors import channel
from hvd_rl.actors.actor import Actor, ActorFailedError, Inheritance
from hvd_rl.actors.batching import Batching
from hvd_rl.actors.latest import Latest
from hvd_rl.actors.surplus import Surplus
from hvd_rl.config.settings import ActorSettings
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.errors import InputError, JobError
from hvd_rl.specs.randomness import seeds
from hvd_rl.specs.shares import share
from hvd_rl.specs.spaces import TaskSpec

_POLL_SECONDS = 0.1
_CLOSE_SECONDS = 1.0


class Driver(Protocol):
    """Decides what the envs do."""

    def orders(self, ready: np.ndarray) -> np.ndarray:
        """For all envs, of which only the `ready` ones get theirs. An actor with only IDLE orders is done.

        Orders that an actor died on are asked for again.
        """

    def receive(self, envs: np.ndarray, rows: np.ndarray) -> None:
        """`envs` has each row's place in the pool."""

    def finish(self) -> None:
        """After the last rows."""


class Processes(NamedTuple):
    """How many actors a pool has, by what its recipe turns out to give."""

    single: int
    vector: int


def default_processes(recipe: EnvRecipe, envs: int, cores: int) -> Processes:
    """Bundled games and vector envs leave half of the cores to the networks. A user's simulator may be slow."""
    few = max(1, cores // 2)
    return Processes(envs if recipe.names_code else few, few)


class ActorPool:
    """Starting it returns at once; `describe` waits for the envs."""

    def __init__(
        self, recipe: EnvRecipe, ids: range, processes: int | Processes, seed: int, settings: ActorSettings
    ) -> None:
        self.recipe, self.ids, self._seed, self._settings = recipe, ids, seed, settings
        self._inheritance = Inheritance(recipe, settings)
        self._batching = Batching(known_quick=not recipe.names_code)
        self.restarts = 0
        self._running = threading.Lock()
        self._closing = False
        self._actors: dict[int, Actor] = {}
        single, vector = (
            min(count, len(ids)) for count in (processes if isinstance(processes, tuple) else [processes] * 2)
        )
        self._share_out(vector)
        self._start(0, 0, scout=single != vector)
        self._started: Future[None] = Future()
        threading.Thread(target=self._start_others, args=(single, vector), daemon=True).start()

    def _share_out(self, count: int) -> None:
        parts = [share(len(self.ids), count, index) for index in range(count)]
        self._places = [slice(part.start, part.stop) for part in parts]  # of each actor's envs
        self._firsts, self._sizes = np.array([[part.start, len(part)] for part in parts]).T

    def _start_others(self, single: int, vector: int) -> None:
        """Only an actor can find out what a factory gives, since the rank does not import it."""
        try:
            with self._running:
                if single != vector and not self._first_words([0], threading.Event())[0]["vector"]:
                    self._share_out(single)
                for index in range(1, 0 if self._closing else len(self._places)):
                    self._start(index, 0)
            self._started.set_result(None)
        except Exception as error:
            self._started.set_exception(error)

    def _first_words(self, actors: Iterable[int], cancel: threading.Event) -> dict[int, dict[str, Any]]:
        def failed(index: int, error: ActorFailedError) -> None:
            raise error.at_start(self.recipe, self._settings)

        messages: dict[int, dict[str, Any]] = {}
        while waiting := set(actors) - messages.keys():
            messages |= self._listen(waiting, _POLL_SECONDS, failed, cancel)
        return messages

    @property
    def pids(self) -> list[int]:
        return [actor.pid for actor in list(self._actors.values())]

    @property
    def warnings(self) -> list[str]:
        return [text for actor in list(self._actors.values()) for text in actor.warnings]

    def describe(self, cancel: threading.Event) -> tuple[TaskSpec, int]:
        """What the envs are, and how many frames are usually stacked for them. Call it once, first."""
        while not wait([self._started], _POLL_SECONDS).done:
            if cancel.is_set():
                raise InterruptedError
        self._started.result()
        with self._running:
            descriptions = self._first_words(self._actors, cancel)
        self._description = first = descriptions[0]
        if any(other != first for other in descriptions.values()):
            raise InputError(f"{self.recipe.key}: the envs of {self.recipe.name} differ in their spaces.")
        self.task = TaskSpec.from_json(first["task"])
        self._report_dtype = channel.report_dtype(self.task, len(self.recipe.info_metrics))
        self._order_dtype = channel.order_dtype(self.task)
        return self.task, first["frame_stack"]

    def prepare(self, frame_stack: int, state_size: int = 0) -> None:
        self.latest = Latest(len(self.ids), self.task, frame_stack, state_size)
        self.surplus = Surplus(len(self.ids), frame_stack) if self._description["together"] else None

    def with_neighbours(self, envs: np.ndarray) -> np.ndarray:
        """The flagged envs, and all that share an actor with one."""
        return np.logical_or.reduceat(envs, self._firsts).repeat(self._sizes)

    def blank_orders(self) -> np.ndarray:
        return np.zeros(len(self.ids), self._order_dtype)

    def run(
        self, driver: Driver, cancel: threading.Event, heartbeat: Callable[[], None] = lambda: None
    ) -> None:
        """Until the driver is done with every env. After a cancellation the pool can only be closed.

        `beat` is called as long as only the actors are waited for, which have a timeout of their own.
        """
        busy: dict[int, float] = {}  # actors, and when they got their orders
        ready = dict.fromkeys(self._actors, 0.0)  # and when they answered
        with self._running:
            while ready or busy:
                left = min(ready.values(), default=math.inf) + self._batching.patience - time.monotonic()
                if not busy or left <= 0:
                    busy |= self._give_orders(driver, ready)
                    ready = {}
                    continue
                messages = self._listen(busy, min(left, _POLL_SECONDS), self._restart, cancel)
                heartbeat()
                now = time.monotonic()
                for index, message in messages.items():
                    ready[index], seconds = now, now - busy.pop(index)
                    if isinstance(message, bytearray):
                        self._batching.answered(seconds)
                        rows = np.frombuffer(message, self._report_dtype)
                        envs = rows["env"].astype(np.int64) + self._places[index].start
                        self.latest.observe(envs, rows)
                        driver.receive(envs, rows)
                    elif message != self._description:
                        raise JobError(f"{self.recipe.name} came back from a restart with different spaces.")
        driver.finish()

    def _give_orders(self, driver: Driver, actors: Collection[int]) -> dict[int, float]:
        """Returns the actors that have something to do, and since when."""
        ready, began = np.zeros(len(self.ids), bool), time.monotonic()
        for index in actors:
            ready[self._places[index]] = True
        orders, sent = driver.orders(ready), {}
        self._batching.called(time.monotonic() - began)
        for index in actors:
            if np.count_nonzero((own := orders[self._places[index]])["op"]):
                self._actors[index].send(own.tobytes())
                sent[index] = time.monotonic()
        return sent

    def _listen(
        self,
        actors: Collection[int],
        seconds: float,
        failed: Callable[[int, ActorFailedError], None],
        cancel: threading.Event,
    ) -> dict[int, Any]:
        """The messages of those actors that are the first to answer, if any does within `seconds`."""
        if cancel.is_set() or self._closing:
            raise InterruptedError
        poll, messages = select.poll(), {}
        for index in actors:
            poll.register(self._actors[index].link.socket, select.POLLIN)
        now = time.monotonic()  # before looking, so that our own slowness is never taken for a hang
        readable = dict(poll.poll(seconds * 1000))
        for index in actors:
            actor = self._actors[index]
            try:
                if actor.link.socket.fileno() in readable:
                    if (message := actor.receive()) is not None:
                        messages[index] = message
                elif actor.deadline < now:
                    raise actor.hung()
            except ActorFailedError as error:
                failed(index, error)
        return messages

    def _restart(self, index: int, error: ActorFailedError) -> None:
        places, allowed = self._places[index], self._settings.max_restarts
        ids = self.ids[places]
        who = f"The actor of env {ids[0]}" if len(ids) == 1 else f"The actor of envs {ids[0]} to {ids[-1]}"
        if self.restarts >= allowed:
            raise JobError(f"{who} {error}\nIt is not restarted: actors.max_restarts is {allowed}.")
        self.restarts += 1
        print(f"warning: {who} {error}\nRestart {self.restarts} of {allowed}.", file=sys.stderr, flush=True)
        self._actors.pop(index).kill()
        self.latest.restarts[places] += 1
        self.latest.fresh[places] = True
        self._start(index, int(self.latest.restarts[places.start]))

    def _start(self, index: int, restarts: int, *, scout: bool = False) -> None:
        ids = self.ids[self._places[index]]
        seed = int(seeds(self._seed, "actor", ids[0], restarts)[0])
        self._actors[index] = Actor(self._inheritance, ids, seed, scout=scout)

    def close(self) -> None:
        """Lets the envs close themselves for a moment, then ends them."""
        self._closing = True
        with self._running:
            deadline = time.monotonic() + _CLOSE_SECONDS
            for actor in self._actors.values():
                actor.ask_to_close()
            while self._actors:
                self._actors.popitem()[1].kill(max(0.0, deadline - time.monotonic()))
