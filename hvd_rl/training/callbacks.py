"""Calls the user's callbacks on rank 0, between rounds, and tells every rank what they asked for."""

import copy
import difflib
import traceback
from collections.abc import Iterable
from concurrent.futures import Future
from typing import NamedTuple

from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.errors import InputError, JobError

_METHODS = ("on_metrics", "on_evaluation", "on_checkpoint")


class _Event(NamedTuple):
    method: str
    argument: object


class _Response(NamedTuple):
    """What came of calling the callbacks."""

    stop_reason: str | None = None  # names the first that returned something true
    failure: str | None = None  # the message, if one raised


def checked_callbacks(given: object) -> list[object]:
    """Returns one callback, or several, as a list. Raises InputError for one that would not be called as meant."""
    callbacks = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for callback in callbacks:
        if isinstance(callback, type):
            raise InputError(
                f"callbacks: {callback.__name__} is a class. Pass one of it: {callback.__name__}()."
            )
        if not any(callable(getattr(callback, method, None)) for method in _METHODS):
            raise InputError(f"callbacks: {callback!r} has none of the methods {', '.join(_METHODS)}.")
        _require_no_misspelt_method(callback)
    return callbacks


def _require_no_misspelt_method(callback: object) -> None:
    missing_methods = [method for method in _METHODS if not hasattr(callback, method)]
    for name in dir(callback):
        if not name.startswith("on_"):
            continue
        if meant := difflib.get_close_matches(name, missing_methods, n=1, cutoff=0.8):
            raise InputError(
                f"callbacks: nothing would call {type(callback).__name__}.{name}. Did you mean {meant[0]}?"
            )


class Callbacks:
    """Queues events for the user's callbacks. All ranks make every call together, and only rank 0's list counts.

    Events wait for `deliver`, so that a slow callback never comes before a stopping job's checkpoint.
    """

    def __init__(self, callbacks: list[object], coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._callbacks = callbacks if coordinator.ranks.rank == 0 else []
        defined_methods = [
            method for method in _METHODS if any(getattr(callback, method, None) for callback in callbacks)
        ]
        self._methods_of_rank_0 = coordinator.ranks.gather(defined_methods)[0]
        self._events: list[_Event] = []
        self.stop_reason: str | None = None
        self.failed = False
        self.error: BaseException | None = None  # what a callback raised; only rank 0 has it

    def note(self, method: str, argument: object) -> None:
        """Queues a call of `method`, if any callback has it."""
        if method in self._methods_of_rank_0 and not self.failed:
            self._events.append(_Event(method, argument))

    def deliver(self) -> None:
        """Makes the queued calls, and sets `stop_reason` if one asks to stop. Raises JobError if one raises."""
        if not self._events:
            return
        coordinator = self._coordinator
        events = self._events
        self._events = []
        # Callbacks keep the caller's thread, as plots and database connections need. Meanwhile another thread
        # answers the other ranks, which would take this one for dead.
        local_response: Future[_Response] = Future()
        answering = coordinator.start(
            lambda: coordinator.wait(local_response, stoppable=False, supervised=False)
        )
        local_response.set_result(self._call(events))
        response = _Response(*coordinator.ranks.gather(answering.result())[0])
        self.stop_reason = self.stop_reason or response.stop_reason
        if response.failure:
            self.failed = True
            coordinator.fail(JobError(response.failure))

    def _call(self, events: list[_Event]) -> _Response:
        """Passes each event to each callback, until one raises."""
        stop_reason = None
        for event in events:
            for callback in self._callbacks:
                name = f"{type(callback).__name__}.{event.method}"
                try:
                    method = getattr(callback, event.method, None)
                    if not method:
                        continue
                    asks_to_stop = bool(method(copy.copy(event.argument)))
                except BaseException as error:  # sys.exit() too, which would leave the other ranks waiting
                    self.error = error
                    return _Response(stop_reason, f"The callback {name} failed:\n{_users_traceback(error)}")
                if asks_to_stop and stop_reason is None:
                    stop_reason = f"the callback {name}"
        return _Response(stop_reason)


def _users_traceback(error: BaseException) -> str:
    """Returns the traceback without its first frame, which is our own call of the callback."""
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
