"""Keeps the mirror up with the run. Ranks agree between rounds what to send, and send it in the background.

One transfer runs at a time, and its files stay on disk until it ends. The next takes the newest checkpoint, so
a slow or absent mirror skips checkpoints and never holds training back.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.console import Console
from hvd_rl.errors import InputError, JobError, NotMirroredError, ReportedError
from hvd_rl.runs.checkpoints.manifests import Manifest, Segment, same_checkpoint
from hvd_rl.runs.folder import RunFolder
from hvd_rl.runs.remote_sync import layout
from hvd_rl.runs.remote_sync.contents import Contents, ForeignMirrorError, Record
from hvd_rl.runs.remote_sync.writer import MirrorWriter, TransferPlan, UnclaimedError
from hvd_rl.storage.remote_folder import RemoteFolder

# The pause before another try doubles with each failure, from the first to the longest.
_FIRST_RETRY_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 10.0
_SILENT_SECONDS = 30.0  # a transfer in which no file arrives for this long is reported as delayed
# How long a job that was told to stop waits for a mirror that takes nothing.
_STOPPING_SECONDS = 90
_CTRL_C_SECONDS = 15
_POLL_SECONDS = 0.05


@dataclass
class _Transfer:
    """A transfer that has been started on every rank, and whose end the ranks have not yet agreed on."""

    plan: TransferPlan | None  # None if it only claims the mirror
    result: Future[str | None] = field(default_factory=Future)  # as `MirrorWriter.commit` returns it
    others_ended: threading.Event = field(default_factory=threading.Event)  # tells the lead to wait no more
    began_at: float = field(default_factory=time.monotonic)


class _TransferStatus(NamedTuple):
    """What a rank reports of its part in the running transfer."""

    done: bool
    idle_seconds: float  # since one of its files last arrived
    error: str | None = None
    is_foreign: bool = False  # the error is that the mirror is another job's
    is_unclaimed: bool = False  # the error is that the mirror has lost its record
    pruning_error: str | None = None


class _FinishStatus(NamedTuple):
    """What a rank reports while the job waits for the mirror at its end."""

    idle_seconds: float
    stop_reason: str | None


class Uploader:
    """Decides when to send what. All ranks make every call together, but for `close`.

    The state below changes only by what all ranks have gathered, so they all take the same branches.
    """

    def __init__(
        self, remote: RemoteFolder, folder: RunFolder, coordinator: Coordinator, console: Console, keep: int
    ) -> None:
        self._remote = remote
        self._folder = folder
        self._coordinator = coordinator
        self._ranks = coordinator.ranks
        self._console = console
        self._keep = keep

        # `begin` settles these.
        self._writer: MirrorWriter
        self._lead_rank = 0
        self._at_start: Contents | None = None
        self._resumed_number = 0

        # What the run has on disk, and what the mirror has as far as this job knows.
        self._segments: list[Segment] = []
        self._newest: Manifest | None = None
        self._newest_mirrored: Manifest | None = None

        self._is_active = False  # from `begin` to `close`
        self._is_claimed = False
        self._lost_to_another_job = ""  # says how, once the mirror is not this job's any more
        self._has_unsent = False  # there is something to send that the running transfer does not cover
        self._is_finishing = False
        self._transfer: _Transfer | None = None
        self.pinned: set[str] = set()  # the running transfer's files, relative to `checkpoints`

        self._is_delayed = False  # the user has been warned, and will be told when the mirror catches up
        self._cause_of_delay = ""
        self._past_outages = 0
        self._retry_pause = 0.0
        self._retry_at = 0.0  # by the coordinator's clock

    # Beginning

    def begin(
        self, record: Record, at_start: Contents | None, resumed: Manifest | None, lead_rank: int = 0
    ) -> None:
        """Claims the mirror. In an outage a resumed run goes on and claims it later, but a new one raises JobError.

        `at_start` is what the mirror held when the job began, or None if it could not be read. The `lead_rank` has
        the run's metrics and policies, so it is the one that claims and commits.
        """
        self._writer = MirrorWriter(self._remote, self._folder.path, record, self._keep)
        self._lead_rank = lead_rank
        self._at_start = at_start
        self._newest = resumed
        if resumed:
            self._resumed_number = resumed.number
            self._segments = resumed.replay

        if at_start is None:
            self._is_delayed = True  # the restorer has said so
        else:
            self._newest_mirrored = at_start.newest
            may_fail = resumed is not None
            if self._succeeds_on_all_ranks(lambda: self._claim_if_lead(resumed), may_fail=may_fail):
                self._is_claimed = self._succeeds_on_all_ranks(self._require_same_mirror, may_fail=may_fail)
        self._has_unsent = not (self._is_claimed and same_checkpoint(resumed, self._newest_mirrored))
        self._is_active = True

    def _succeeds_on_all_ranks(self, work: Callable[[], None], *, may_fail: bool) -> bool:
        """Runs `work` on every rank. An outage on any makes all return False if it `may_fail`, and else raise."""

        def succeeds() -> bool:
            try:
                work()
            except JobError:
                if may_fail:
                    return False
                raise
            return True

        succeeded_here = self._coordinator.run_in_background(succeeds, stoppable=False)
        return all(self._ranks.gather(succeeded_here))

    def _claim_if_lead(self, newest: Manifest | None) -> None:
        if self._ranks.rank == self._lead_rank:
            self._writer.claim(self._at_start, self._resumed_number, newest)

    def _require_same_mirror(self) -> None:
        """Raises InputError unless this rank sees the claim that the lead has just written."""
        try:
            self._writer.require_claim()
        except (UnclaimedError, ForeignMirrorError):
            raise InputError(
                f"checkpoint.mirror: rank {self._ranks.rank} does not find in {self._remote.url} what rank "
                f"{self._lead_rank} has just written. All hosts have to reach the same place, and only one job may."
            ) from None

    # While the job trains

    def note_written(self, segments: list[Segment], manifest: Manifest | None = None) -> None:
        """Takes note of the replay that is on disk now and, after a checkpoint, of its manifest."""
        if manifest:
            self._newest = manifest
        if manifest or segments != self._segments:
            self._has_unsent = True
        self._segments = segments

    def advance(self) -> None:
        """Checks on the running transfer, and starts the next if it has ended and there is more to send.

        It never waits for the mirror, and uses no collective while the mirror is up to date.
        """
        if self._transfer:
            self._check_on(self._transfer)
        may_start = self._is_active and not self._transfer and self._coordinator.clock >= self._retry_at
        if may_start and self._has_unsent:
            self._start_transfer()

    # Ending

    def finish(self, patience_seconds: float) -> JobError | None:
        """Sends all that is left, with the summary. It gives up if no file arrives for that long.

        Returns the error that the job has to end with, unless all has arrived or the job never began.
        """
        has_sent_all = not self._is_active or self._send_the_rest(patience_seconds)
        self.close()
        only_here = f"The end of this job is only in {self._folder.path}, so keep that folder."
        if self._lost_to_another_job:
            return JobError(
                f"checkpoint.mirror: {self._lost_to_another_job}\n{only_here} To keep this job's result too, run the "
                "command there with another checkpoint.mirror."
            )
        if not has_sent_all:
            return NotMirroredError(
                f"checkpoint.mirror: {self._cause_of_delay or f'{self._remote.url}: takes no files.'}\n{only_here} "
                "The same command there sends the rest."
            )
        return None

    def _send_the_rest(self, patience_seconds: float) -> bool:
        """Returns False if it gave up waiting."""
        self._is_finishing = True
        self._has_unsent = True
        self._retry_at = 0.0
        began_at = time.monotonic()
        while self._is_active and self._has_work_left():
            self.advance()
            self._coordinator.run_here(self._wait_briefly)
            report = _FinishStatus(self._idle_seconds(began_at), self._coordinator.requests.reason())
            statuses = [_FinishStatus._make(fields) for fields in self._ranks.gather(report)]

            stop_reasons = [status.stop_reason for status in statuses]
            if any(stop_reasons):
                limit = _CTRL_C_SECONDS if "SIGINT" in stop_reasons else _STOPPING_SECONDS
                patience_seconds = min(patience_seconds, limit)
            if all(status.idle_seconds > patience_seconds for status in statuses) and self._has_work_left():
                return False
        return True

    def close(self) -> None:
        """Starts no more transfers, and abandons the running one. It needs no other rank."""
        if self._transfer:
            self._transfer.others_ended.set()
        self._is_active = False
        self._transfer = None
        self.pinned = set()

    def _has_work_left(self) -> bool:
        return self._has_unsent or self._transfer is not None

    def _wait_briefly(self) -> None:
        if self._transfer and not self._transfer.result.done():
            wait([self._transfer.result], _POLL_SECONDS)
        elif self._has_work_left():
            time.sleep(_POLL_SECONDS / 5)

    def _idle_seconds(self, began_at: float) -> float:
        """Returns how long no file of this rank has arrived, counting from `began_at` at the earliest."""
        return time.monotonic() - max(began_at, self._writer.advanced_at)

    # Starting a transfer

    def _start_transfer(self) -> None:
        """Starts sending on a thread. If the mirror is not claimed, this transfer claims it and the next sends."""
        plan = None
        if self._is_claimed:
            plan = self._agree_on_plan()
            self._has_unsent = False
        transfer = _Transfer(plan)
        self._transfer = transfer
        threading.Thread(
            target=self._run_transfer, args=(transfer, self._newest), name="mirror", daemon=True
        ).start()

    def _agree_on_plan(self) -> TransferPlan:
        """Plans to send the newest checkpoint or, if the mirror has it, the replay since. It pins those files.

        Each file is sent by one of the ranks that have it. One that none has may be in the mirror already.
        """
        sends_checkpoint = self._is_finishing or not same_checkpoint(self._newest, self._newest_mirrored)
        manifest = self._newest if sends_checkpoint else None
        entries = manifest.files if manifest else self._segments
        self.pinned = {entry["file"] for entry in entries}

        names = [layout.name_of(entry) for entry in entries]
        sizes_by_rank = self._ranks.gather(_sizes_of_existing(self._folder.path, names))
        senders = {}
        for name in names:
            holders = [rank for rank, rank_sizes in enumerate(sizes_by_rank) if name in rank_sizes]
            if holders:
                senders[name] = layout.rank_for(name, holders)
        return TransferPlan(
            manifest,
            senders,
            sizes={name: sizes_by_rank[sender][name] for name, sender in senders.items()},
            live_replay={layout.name_of(segment) for segment in self._segments},
            is_final=self._is_finishing,
        )

    def _run_transfer(self, transfer: _Transfer, newest: Manifest | None) -> None:
        """Does this rank's part of a transfer. It runs on a thread of its own, and so uses no collective."""
        plan = transfer.plan
        pruning_error = None
        try:
            if plan is None:
                self._claim_if_lead(newest)
            else:
                self._writer.send_share(plan, self._ranks.rank)
                if self._ranks.rank == self._lead_rank and (plan.manifest or plan.is_final):
                    pruning_error = self._writer.commit(plan, transfer.others_ended)
        except BaseException as error:
            transfer.result.set_exception(error)
        else:
            transfer.result.set_result(pruning_error)

    # Checking on a transfer

    def _check_on(self, transfer: _Transfer) -> None:
        """Asks how the transfer stands on every rank, and ends it if all are done."""
        report = self._status_of(transfer)
        statuses = [_TransferStatus._make(fields) for fields in self._ranks.gather(report)]
        for status in statuses:
            if status.is_foreign:
                self._lost_to_another_job = str(status.error)
                if not self._is_finishing:
                    self._console.warn(
                        f"{status.error} This job goes on in {self._folder.path}, and will not count as finished "
                        "until it has another checkpoint.mirror."
                    )
                self.close()
                return
        if all(status.done for rank, status in enumerate(statuses) if rank != self._lead_rank):
            transfer.others_ended.set()

        errors = [status.error for status in statuses if status.error is not None]
        all_done = all(status.done for status in statuses)
        if errors:
            self._warn_of_delay(errors[0])
        elif not all_done and all(status.idle_seconds > _SILENT_SECONDS for status in statuses):
            self._warn_of_delay(f"{self._remote.url}: has taken no file for {_SILENT_SECONDS:g} s.")
        if not all_done:
            return

        self._transfer = None
        self.pinned = set()
        for status in statuses:
            if status.pruning_error:
                self._console.warn(
                    f"{status.pruning_error} Old checkpoints stay in the mirror for now.",
                    once_for="mirror: pruning",
                )
        if errors:
            self._note_failure(lost_claim=any(status.is_unclaimed for status in statuses))
        else:
            self._note_success(transfer.plan)

    def _status_of(self, transfer: _Transfer) -> _TransferStatus:
        done = transfer.result.done()
        idle_seconds = self._idle_seconds(transfer.began_at)
        if not done:
            return _TransferStatus(done, idle_seconds)
        error = transfer.result.exception()
        if error is None:
            return _TransferStatus(done, idle_seconds, pruning_error=transfer.result.result())
        return _TransferStatus(
            done,
            idle_seconds,
            error=str(error) if isinstance(error, ReportedError) else f"{type(error).__name__}: {error}.",
            is_foreign=isinstance(error, ForeignMirrorError),
            is_unclaimed=isinstance(error, UnclaimedError),
        )

    def _note_failure(self, *, lost_claim: bool) -> None:
        """Schedules another try. A mirror that has lost its record is then claimed and filled again."""
        if lost_claim:
            self._is_claimed = False
            self._newest_mirrored = None
        self._has_unsent = True
        self._retry_pause = min(max(2 * self._retry_pause, _FIRST_RETRY_SECONDS), _LONGEST_RETRY_SECONDS)
        self._retry_at = self._coordinator.clock + self._retry_pause

    def _note_success(self, plan: TransferPlan | None) -> None:
        self._is_claimed = True
        self._retry_pause = 0.0
        if plan is None:
            return
        if plan.manifest:
            self._newest_mirrored = plan.manifest
            if not plan.is_final and plan.manifest.replay != self._segments:  # rows were written after it
                self._has_unsent = True
        if self._is_delayed:
            self._is_delayed = False
            self._cause_of_delay = ""
            self._past_outages += 1
            reached = f" to checkpoint {self._newest_mirrored.number}" if self._newest_mirrored else ""
            self._console.say(f"the mirror has caught up{reached}")

    def _warn_of_delay(self, cause: str) -> None:
        """Warns once for each outage."""
        self._cause_of_delay = cause
        if self._is_delayed:
            return
        self._is_delayed = True
        outlook = (
            "The job waits a while for it"
            if self._is_finishing
            else "Training goes on, and it is tried again"
        )
        self._console.warn(
            f"The mirror is delayed. {cause} {outlook}.", once_for=f"mirror: {self._past_outages}"
        )


def _sizes_of_existing(run: Path, names: list[str]) -> dict[str, int]:
    sizes = {}
    for name in names:
        try:
            sizes[name] = (run / name).stat().st_size
        except OSError:
            continue
    return sizes
