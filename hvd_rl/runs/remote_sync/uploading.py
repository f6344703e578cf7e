"""Keeps the mirror up with the run. Ranks agree between rounds what to send, and send it in the background.

One transfer runs at a time, and its files stay on disk until it ends. The next takes the newest checkpoint, so
a slow or absent mirror skips checkpoints and never holds training back.
"""

import contextlib
import threading
import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future, wait

from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.console import Console
from hvd_rl.errors import InputError, JobError, ReportedError
from hvd_rl.runs.checkpoints.manifests import Manifest, Segment, same
from hvd_rl.runs.folder import RunFolder
from hvd_rl.runs.remote_sync.contents import Contents, ForeignMirrorError, Record, name_of
from hvd_rl.runs.remote_sync.transfers import Plan, Transfers, UnclaimedError
from hvd_rl.storage.remote_folder import RemoteFolder

_RETRY_SECONDS = (1.0, 10.0)  # the pause after a failure starts at the first, and doubles up to the second
_SILENT_SECONDS = 30.0
# How long a job that was told to stop waits for a mirror that takes nothing.
_STOPPING_SECONDS, _CTRL_C_SECONDS = 90, 15
_POLL_SECONDS = 0.05


class Uploader:
    """All ranks call each method together."""

    def __init__(
        self, remote: RemoteFolder, folder: RunFolder, coordinator: Coordinator, console: Console, keep: int
    ) -> None:
        self._remote, self._folder, self._coordinator, self._keep = remote, folder, coordinator, keep
        self._console, self._ranks = console, coordinator.ranks
        self.pinned: set[str] = set()  # the files of the running transfer, relative to `checkpoints`
        self._active = self._claimed = self._behind = self._final = self._delayed = False
        self._manifest: Manifest | None = None  # the run's newest
        self._mirrored: Manifest | None = None  # the mirror's newest, as far as this job knows
        self._segments: list[Segment] = []
        self._running: Future[str | None] | None = None
        self._plan: Plan | None = None  # None while the running transfer is the claim
        self._others_ended = threading.Event()
        self._began_at = self._retry_at = self._pause = 0.0
        self._outages = 0

    def begin(self, record: Record, seen: Contents | None, resumed: Manifest | None, lead: int = 0) -> None:
        """Rank `lead` has the run's metrics and policies. A new run does not start without its mirror."""
        self._transfers = Transfers(self._remote, self._folder.path, record, self._keep)
        self._lead, self._manifest, self._segments = lead, resumed, resumed.replay if resumed else []
        self._seen, self._resumed = seen, resumed.number if resumed else 0

        def everywhere(work: Callable[[], None]) -> bool:
            def succeeds() -> bool:
                try:
                    work()
                except JobError:
                    if not resumed:
                        raise
                    return False
                return True

            return all(self._ranks.gather(self._coordinator.run_in_background(succeeds, stoppable=False)))

        self._claimed = bool(seen) and everywhere(lambda: self._claim(resumed)) and everywhere(self._check)
        self._mirrored = seen.newest if seen else None
        self._active, self._delayed = True, seen is None
        self._behind = not (self._claimed and same(resumed, self._mirrored))

    def _claim(self, newest: Manifest | None) -> None:
        if self._ranks.rank == self._lead:
            self._transfers.claim(self._seen, self._resumed, newest)

    def _check(self) -> None:
        try:
            self._transfers.require_claim()
        except (UnclaimedError, ForeignMirrorError):
            raise InputError(
                f"checkpoint.mirror: rank {self._ranks.rank} does not find in {self._remote.url} what rank "
                f"{self._lead} has just written. All hosts have to reach the same place, and only one job may."
            ) from None

    def note(self, segments: list[Segment], manifest: Manifest | None = None) -> None:
        """The replay that is on disk now and, after a checkpoint, its manifest."""
        self._behind |= bool(manifest) or segments != self._segments
        self._segments, self._manifest = segments, manifest or self._manifest

    def advance(self) -> None:
        """Never waits for the mirror, and costs nothing while it is up to date."""
        if self._running:
            self._collect(self._running)
        if self._active and self._behind and not self._running and self._coordinator.clock >= self._retry_at:
            self._start()

    def finish(self, patience: float) -> None:
        """Sends all that is left, with the summary, unless nothing arrives for `patience` seconds."""
        if not self._active:
            return
        self._final = self._behind = True
        self._retry_at, began = 0.0, time.monotonic()
        while self._active and (self._behind or self._running):
            self.advance()
            self._coordinator.run_here(self._rest)
            idle = time.monotonic() - max(began, self._transfers.advanced_at)
            idles, reasons = zip(
                *self._ranks.gather([idle, self._coordinator.requests.reason()]), strict=True
            )
            if any(reasons):
                patience = min(patience, _CTRL_C_SECONDS if "SIGINT" in reasons else _STOPPING_SECONDS)
            if min(idles) > patience and (self._behind or self._running):
                self._console.warn(
                    f"The mirror {self._remote.url} lacks the end of this job, which is only in "
                    f"{self._folder.path}. The same command there sends the rest."
                )
                break
        self.close()

    def _rest(self) -> None:
        if self._running and not self._running.done():
            wait([self._running], _POLL_SECONDS)
        elif self._behind or self._running:
            time.sleep(_POLL_SECONDS / 5)

    def close(self) -> None:
        """Needs no other rank."""
        self._active, self.pinned, self._running = False, set(), None
        self._others_ended.set()

    def _start(self) -> None:
        self._plan = plan = self._agree() if self._claimed else None
        self._behind, self._began_at = plan is None, time.monotonic()
        self._others_ended = others_ended = threading.Event()
        self._running = future = Future[str | None]()
        rank, newest = self._ranks.rank, self._manifest

        def transfer() -> str | None:
            if plan is None:
                self._claim(newest)
                return None
            self._transfers.send_share(plan, rank)
            commits = rank == self._lead and (plan.manifest or plan.final)
            return self._transfers.commit(plan, others_ended) if commits else None

        def run() -> None:
            try:
                future.set_result(transfer())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="mirror", daemon=True).start()

    def _agree(self) -> Plan:
        """Each file is sent by one of the ranks that have it. One that none has may be in the mirror already."""
        manifest = self._manifest if self._final or not same(self._manifest, self._mirrored) else None
        entries = manifest.files if manifest else self._segments
        self.pinned = {entry["file"] for entry in entries}
        names = list(map(name_of, entries))
        senders, sizes = {}, {}
        for name, *own in zip(names, *self._ranks.gather(list(map(self._size, names))), strict=True):
            if holders := [rank for rank, size in enumerate(own) if size is not None]:
                senders[name] = holders[zlib.crc32(name.encode()) % len(holders)]
                sizes[name] = own[senders[name]]
        live = set(map(name_of, self._segments))
        return Plan(manifest, senders, sizes, live, self._final)

    def _size(self, name: str) -> int | None:
        with contextlib.suppress(OSError):
            return (self._folder.path / name).stat().st_size
        return None

    def _collect(self, running: Future[str | None]) -> None:
        done = running.done()
        error = running.exception() if done else None
        idle = time.monotonic() - max(self._began_at, self._transfers.advanced_at)
        own = [done, idle, _describe(error), running.result() if done and not error else None]
        dones, idles, errors, leftovers = zip(*self._ranks.gather(own), strict=True)
        failures = dict(filter(None, errors))
        if foreign := failures.get(ForeignMirrorError.__name__):
            self._console.warn(f"{foreign} This job goes on in {self._folder.path}, without a mirror.")
            self.close()
            return
        if all(done for rank, done in enumerate(dones) if rank != self._lead):
            self._others_ended.set()
        if failures:
            self._warn_of_delay(next(filter(None, errors))[1])
        elif min(idles) > _SILENT_SECONDS and not all(dones):
            self._warn_of_delay(f"{self._remote.url}: has taken no file for {_SILENT_SECONDS:g} s.")
        if not all(dones):
            return
        self._running, self.pinned = None, set()
        for cause in filter(None, leftovers):
            self._console.warn(
                f"{cause} Old checkpoints stay in the mirror for now.", once_for="mirror: pruning"
            )
        if failures:
            if UnclaimedError.__name__ in failures:
                self._claimed, self._mirrored = False, None
            self._pause = min(max(2 * self._pause, _RETRY_SECONDS[0]), _RETRY_SECONDS[1])
            self._behind, self._retry_at = True, self._coordinator.clock + self._pause
        else:
            self._succeeded(self._plan)

    def _succeeded(self, plan: Plan | None) -> None:
        self._claimed, self._pause = True, 0.0
        if plan is None:
            return
        self._mirrored = plan.manifest or self._mirrored
        if plan.manifest and not plan.final:
            self._behind |= plan.manifest.replay != self._segments
        if self._delayed:
            self._delayed, self._outages = False, self._outages + 1
            reached = f" to checkpoint {self._mirrored.number}" if self._mirrored else ""
            self._console.say(f"the mirror has caught up{reached}")

    def _warn_of_delay(self, cause: str) -> None:
        if not self._delayed:
            then = (
                "The job waits a while for it" if self._final else "Training goes on, and it is tried again"
            )
            self._console.warn(f"The mirror is delayed. {cause} {then}.", once_for=f"mirror: {self._outages}")
        self._delayed = True


def _describe(error: BaseException | None) -> tuple[str, str] | None:
    if error is None:
        return None
    kind = type(error).__name__
    return kind, str(error) if isinstance(error, ReportedError) else f"{kind}: {error}."
