"""A rank's actor processes. They share the policy's calls, and one that fails is restarted within a budget."""

import contextlib
import math
import select
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, Protocol

import numpy as np

from hvd_rl.actors import channel
from hvd_rl.actors.actor import Actor, ActorFailedError, LaunchContext, Message
from hvd_rl.actors.policy_inputs import PolicyInputs
from hvd_rl.actors.run_ahead import RunAheadBuffer
from hvd_rl.config.env_settings import ActorSettings
from hvd_rl.console import Console
from hvd_rl.envs.objections import Objection
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.errors import InputError, JobError, ReportedError
from hvd_rl.specs.randomness import seeds
from hvd_rl.specs.shares import share
from hvd_rl.specs.spaces import TaskSpec

_POLL_SECONDS = 0.1
_CLOSE_SECONDS = 1.0

_QUICK_ANSWER_SECONDS = 0.01
_AVERAGED_ANSWERS = 256
_SHORTEST_WAIT_SECONDS = 0.001  # poll counts in milliseconds


class Driver(Protocol):
    """Decides what a pool's envs do, and takes their rows."""

    def next_commands(self, ready: np.ndarray) -> np.ndarray:
        """Returns a command for every env. Only those of the envs that are flagged as `ready` are sent.

        An actor whose commands are all IDLE is done. One that dies on its commands is ready again after its restart.
        """

    def receive(self, envs: np.ndarray, rows: np.ndarray) -> None:
        """Takes one actor's answer. `envs` has the index in the pool of each row's env."""

    def finish(self) -> None:
        """Is called after the last rows."""


class Processes(NamedTuple):
    """How many actors a pool has if its recipe turns out to give single envs, and if it gives a vector env.

    Single envs that turn out to be able to share a process have as many as a vector env.
    """

    single: int
    vector: int


def default_processes(recipe: EnvRecipe, envs: int, cores: int) -> Processes:
    """Returns the number of actors where `actors.processes` is not set.

    Bundled games and vector envs leave half of the cores to the networks. A user's single env may be slow, so
    each gets an actor, unless `sharing.py` finds otherwise.
    """
    half_of_cores = max(1, cores // 2)
    return Processes(single=envs if recipe.names_code else half_of_cores, vector=half_of_cores)


class Batching:
    """Decides how long the policy's next call waits for actors that are still stepping. It changes no result.

    Quick envs go in lockstep, with one call for all. Slow ones, which may be uneven, advance on their own.
    """

    def __init__(self, *, known_quick: bool) -> None:
        self._known_quick = known_quick
        self._answer_count = 0
        self._answer_seconds = 0.0  # a moving average
        self._call_seconds = 0.0

    def record_answer(self, seconds: float) -> None:
        """Notes how long an actor took to answer its commands."""
        self._answer_count += 1
        self._answer_seconds += (seconds - self._answer_seconds) / min(self._answer_count, _AVERAGED_ANSWERS)

    def record_policy_call(self, seconds: float) -> None:
        """Notes how long the policy took. The estimate rises only slowly, since the first call compiles."""
        self._call_seconds = min(seconds, 1.1 * self._call_seconds + 1e-4)

    @property
    def wait_seconds(self) -> float:
        """How long an actor that has answered waits for the others."""
        if self._known_quick or self._answer_seconds < max(_QUICK_ANSWER_SECONDS, 2 * self._call_seconds):
            return math.inf
        # A call costs the same however few envs it serves, so a costly one must not run all the time.
        return 2 * self._call_seconds if self._call_seconds > _SHORTEST_WAIT_SECONDS else 0


class ActorPool:
    """The actors that hold the envs `ids`, each a consecutive run of them.

    The constructor returns at once, while the actors start. Call `describe`, which waits for them, then `prepare`,
    then `run` as often as needed, and `close`.

    Commands, rows and the policy's inputs are by *player*. That is an env, or where envs are games, one of its seats.
    """

    def __init__(
        self, recipe: EnvRecipe, ids: range, processes: int | Processes, seed: int, settings: ActorSettings
    ) -> None:
        self.recipe = recipe
        self.ids = ids
        self.restarts = 0
        self.found_quick = False  # by a trial, which is over once `describe` has returned
        self._seed = seed
        self._settings = settings
        self._launch_context = LaunchContext(recipe, settings)
        self._batching = Batching(known_quick=not recipe.names_code)
        self._actors: dict[int, Actor] = {}
        self._lock = threading.Lock()  # held by whichever thread is using the actors
        self._closing = False

        if not isinstance(processes, Processes):
            processes = Processes(single=processes, vector=processes)
        processes = Processes(single=min(processes.single, len(ids)), vector=min(processes.vector, len(ids)))
        # The rank does not import the factory, so only an actor can find out whether it gives a vector env.
        # Where the number of actors depends on that, the first one goes ahead as a scout.
        needs_scout = processes.single != processes.vector
        self._divide_envs(processes.vector)
        self._start_actor(0, scout=needs_scout)
        self._all_started: Future[None] = Future()
        threading.Thread(target=self._start_other_actors, args=(processes, needs_scout), daemon=True).start()

    def _divide_envs(self, actor_count: int) -> None:
        shares = [share(len(self.ids), actor_count, index) for index in range(actor_count)]
        self._env_slices = [slice(envs.start, envs.stop) for envs in shares]
        self._first_envs = np.array([envs.start for envs in shares])
        self._env_counts = np.array([len(envs) for envs in shares])

    def _start_actor(self, index: int, *, restarts: int = 0, scout: bool = False) -> None:
        env_ids = self.ids[self._env_slices[index]]
        seed = int(seeds(self._seed, "actor", env_ids[0], restarts)[0])
        self._actors[index] = Actor(self._launch_context, env_ids, seed, scout=scout, may_try_sharing=scout)

    def _start_other_actors(self, processes: Processes, has_scout: bool) -> None:
        try:
            with self._lock:
                if has_scout and self._scout_finds_that_envs_stay_apart():
                    self._divide_envs(processes.single)
                if not self._closing:
                    for index in range(len(self._actors), len(self._env_slices)):
                        self._start_actor(index)
            self._all_started.set_result(None)
        except Exception as error:
            self._all_started.set_exception(error)

    def _scout_finds_that_envs_stay_apart(self) -> bool:
        """A scout that has made a trial is ended, and any other stays as the first actor."""
        announcement = self._wait_for_start_up_messages([0], threading.Event())[0]
        if not announcement.get("tries_sharing"):
            return not announcement["is_vector"]
        # A fault that has nothing to do with sharing comes up again in the actors.
        with contextlib.suppress(ReportedError):
            self.found_quick = self._wait_for_start_up_messages([0], threading.Event())[0]["can_share"]
        self._actors.pop(0).kill()
        return not self.found_quick

    def _wait_for_start_up_messages(self, actors: Collection[int], cancel: threading.Event) -> dict[int, Any]:
        """Returns the next JSON message of each of these actors. A failure ends the job, with no restart."""

        def give_up(index: int, error: ActorFailedError) -> None:
            raise error.as_start_up_error(self.recipe, self._settings)

        messages: dict[int, Message] = {}
        while silent := set(actors) - messages.keys():
            messages |= self._poll(silent, _POLL_SECONDS, give_up, cancel)
        return messages

    @property
    def pids(self) -> list[int]:
        return [
            actor.pid for actor in list(self._actors.values())
        ]  # a copy, since a thread may be adding actors

    @property
    def warnings(self) -> list[str]:
        return [text for actor in list(self._actors.values()) for text in actor.warnings]

    @property
    def objections(self) -> list[Objection]:
        return [objection for actor in list(self._actors.values()) for objection in actor.objections]

    def describe(self, cancel: threading.Event) -> tuple[TaskSpec, int]:
        """Waits for the envs, and returns their task and how many frames are usually stacked for it."""
        while not wait([self._all_started], _POLL_SECONDS).done:
            if cancel.is_set():
                raise InterruptedError
        self._all_started.result()
        with self._lock:
            descriptions = self._wait_for_start_up_messages(self._actors, cancel)
        self._description = descriptions[0]
        if any(description != self._description for description in descriptions.values()):
            raise InputError(f"{self.recipe.key}: the envs of {self.recipe.name} differ in their spaces.")
        self.task = TaskSpec.from_json(self._description["task"])
        seat_count = len(self.task.seats) or 1
        self.player_count = len(self.ids) * seat_count
        self._player_slices = [
            slice(envs.start * seat_count, envs.stop * seat_count) for envs in self._env_slices
        ]
        self._row_dtype = channel.row_dtype(self.task, self.recipe)
        self._command_dtype = channel.command_dtype(self.task)
        return self.task, self._description["frame_stack"]

    def prepare(self, frame_stack: int, state_size: int = 0) -> None:
        """Makes the buffers that last from one `run` to the next."""
        self.policy_inputs = PolicyInputs(self.player_count, self.task, frame_stack, state_size)
        self.run_ahead: RunAheadBuffer | None = None
        if self._description["steps_together"]:
            self.run_ahead = RunAheadBuffer(len(self.ids), frame_stack)

    def with_neighbours(self, flagged: np.ndarray) -> np.ndarray:
        """Returns flags for the `flagged` envs and for all that share an actor with one."""
        return np.logical_or.reduceat(flagged, self._first_envs).repeat(self._env_counts)

    def idle_commands(self) -> np.ndarray:
        return np.zeros(self.player_count, self._command_dtype)

    def run(
        self, driver: Driver, cancel: threading.Event, heartbeat: Callable[[], None] = lambda: None
    ) -> None:
        """Executes the driver's commands until it has none left. After a cancellation the pool can only be closed.

        `heartbeat` is called while the pool waits for actors, since those have a timeout of their own.
        """
        busy_since: dict[int, float] = {}  # by actor
        ready_since = dict.fromkeys(self._actors, 0.0)
        with self._lock:
            while ready_since or busy_since:
                first_ready = min(ready_since.values(), default=math.inf)
                seconds_to_call = first_ready + self._batching.wait_seconds - time.monotonic()
                if not busy_since or seconds_to_call <= 0:
                    busy_since |= self._send_commands(driver, ready_since)
                    ready_since = {}
                    continue
                messages = self._poll(busy_since, min(seconds_to_call, _POLL_SECONDS), self._restart, cancel)
                heartbeat()
                now = time.monotonic()
                for index, message in messages.items():
                    busy_seconds = now - busy_since.pop(index)
                    ready_since[index] = now
                    if isinstance(message, bytearray):
                        self._batching.record_answer(busy_seconds)
                        rows = np.frombuffer(message, self._row_dtype)
                        envs = rows["env"].astype(np.int64) + self._player_slices[index].start
                        self.policy_inputs.observe(envs, rows)
                        driver.receive(envs, rows)
                    elif message != self._description:  # only a restarted actor describes its envs here
                        raise JobError(f"{self.recipe.name} came back from a restart with different spaces.")
        driver.finish()

    def _send_commands(self, driver: Driver, ready_actors: Collection[int]) -> dict[int, float]:
        """Sends the driver's next commands. Returns the actors that have something to do, and since when."""
        ready_envs = np.zeros(self.player_count, bool)
        began = time.monotonic()
        for index in ready_actors:
            ready_envs[self._player_slices[index]] = True
        commands = driver.next_commands(ready_envs)
        self._batching.record_policy_call(time.monotonic() - began)
        sent_at = {}
        for index in ready_actors:
            actor_commands = commands[self._player_slices[index]]
            if np.count_nonzero(actor_commands["op"]):  # not all IDLE
                self._actors[index].send(actor_commands.tobytes())
                sent_at[index] = time.monotonic()
        return sent_at

    def _poll(
        self,
        actors: Collection[int],
        seconds: float,
        on_failure: Callable[[int, ActorFailedError], None],
        cancel: threading.Event,
    ) -> dict[int, Message]:
        """Waits at most `seconds` for any of these actors, and returns the messages of those that have answered."""
        if cancel.is_set() or self._closing:
            raise InterruptedError
        poll = select.poll()
        for index in actors:
            poll.register(self._actors[index].channel.socket, select.POLLIN)
        now = time.monotonic()  # taken before polling, so that our own slowness never counts as a hang
        readable = dict(poll.poll(seconds * 1000))
        messages = {}
        for index in actors:
            actor = self._actors[index]
            try:
                if actor.channel.socket.fileno() in readable:
                    message = actor.receive()
                    if message is not None:
                        messages[index] = message
                elif actor.deadline < now:
                    raise actor.hang_error()
            except ActorFailedError as error:
                on_failure(index, error)
        return messages

    def _restart(self, index: int, error: ActorFailedError) -> None:
        """Replaces a failed actor, with a warning. Raises a JobError once `actors.max_restarts` is used up."""
        envs = self._env_slices[index]
        env_ids = self.ids[envs]
        if len(env_ids) == 1:
            failure = f"The actor of env {env_ids[0]} {error}"
        else:
            failure = f"The actor of envs {env_ids[0]} to {env_ids[-1]} {error}"
        allowed = self._settings.max_restarts
        if self.restarts >= allowed:
            raise JobError(f"{failure}\nIt is not restarted: actors.max_restarts is {allowed}.")
        self.restarts += 1
        Console().warn(f"{failure}\nRestart {self.restarts} of {allowed}.")
        self._actors.pop(index).kill()
        players = self._player_slices[index]
        self.policy_inputs.restarts[players] += 1
        self.policy_inputs.needs_reset[players] = True
        self._start_actor(index, restarts=int(self.policy_inputs.restarts[players.start]))

    def close(self) -> None:
        """Gives the envs a moment to close themselves, and then kills the actors."""
        self._closing = True
        with self._lock:
            deadline = time.monotonic() + _CLOSE_SECONDS
            for actor in self._actors.values():
                actor.ask_to_close()
            while self._actors:
                _, actor = self._actors.popitem()
                actor.kill(grace_seconds=max(0.0, deadline - time.monotonic()))
