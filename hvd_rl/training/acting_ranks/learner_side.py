"""A learner's view of the job's acting ranks. All learners make every call together."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from hvd_rl import __version__
from hvd_rl.actors.collector import Collected, FinishedEpisode
from hvd_rl.actors.evaluation import PlayedEpisode
from hvd_rl.cluster.agreement import require_agreement
from hvd_rl.cluster.coordinator import Coordinator, StoppedError
from hvd_rl.config.comparing import job_settings
from hvd_rl.config.settings import Config
from hvd_rl.console import Console
from hvd_rl.errors import PeerLostError, ReportedError
from hvd_rl.runs import config_file
from hvd_rl.runs.array_files import pack
from hvd_rl.runs.code import digests, named_code
from hvd_rl.runs.resume.inputs import Digests
from hvd_rl.runs.snapshot_arrays import Snapshots, snapshot_arrays
from hvd_rl.runs.summary_file import Summary
from hvd_rl.specs.shares import share
from hvd_rl.specs.spaces import Feature, TaskSpec
from hvd_rl.training.acting_ranks.messages import FlatWeights, Order, Report, joined, parted, rows_from_bytes
from hvd_rl.training.envs import EnvFindings, describe_envs

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network
    from hvd_rl.training.reporting import Reporter


def require_same_job(config: Config, job: Coordinator) -> None:
    """Raises InputError unless learners and acting ranks have the same release, settings and code."""
    require_agreement(job, {"the version of hvd_rl": __version__} | job_settings(config))
    code = job.run_here(lambda: digests(named_code(config)))
    require_agreement(job, {f"the code of {key}": digest for key, digest in code.items()})


class ActingRanks:
    """Does for a learner what `Envs` and `Acting` do for a rank that has envs of its own."""

    pids: Sequence[int] = ()

    def __init__(self, job: Coordinator, learners: Coordinator) -> None:
        self._job = job
        self._learners = learners
        self.count = job.ranks.size - learners.ranks.size
        self.ids = range(0)  # the envs whose rows this learner holds
        self.descriptions: list[str] = []  # a line of the header for each acting rank
        self.failed = False  # an env, an actor or an acting rank has failed
        self.restarts = 0
        self._round_is_open = False  # the acting ranks are collecting, and wait for `finish_round`
        self._is_lost = False
        self._new_warnings: list[str] = []
        self._latest_inputs: list[Digests] = []

    # Setting up

    def start(
        self, config: Config, earlier: Sequence[Config | None], features: Sequence[Feature]
    ) -> "ActingRanks":
        """Starts the envs. `earlier` are the stored configs by which `config` was settled."""
        learners = self._learners.ranks
        self.ids = share(config.actors.envs, learners.size, learners.rank)
        arguments = {
            "earlier": [config_file.to_data(each) if each else None for each in earlier],
            "features": [dataclasses.asdict(feature) for feature in features],
        }
        with self._order(Order.START, arguments):
            self._job.follow()  # while they settle the config
            require_same_job(config, self._job)
            self._job.follow()  # while they start the envs
            self._job.follow(stoppable=True)  # while they read their inputs
        self._config = config
        return self

    def describe(self, coordinator: Coordinator) -> tuple[TaskSpec, EnvFindings] | None:
        with self._order(Order.DESCRIBE):
            described = describe_envs(self._config, [], self._job)
            self._hear(self._job.ranks.gather(None))
        return described

    def prepare(self, frame_stack: int, state_size: int = 0) -> None:
        """The acting ranks ready their envs in `build`."""

    def build(self, network: "Network", reporter: "Reporter") -> "ActingRanks":
        """Has each acting rank make a network like this one, whose weights they will get."""
        self._weights = FlatWeights(network)
        self._reporter = reporter
        with self._order(Order.BUILD, {"task": network.task.to_json(), "frame_stack": network.frame_stack}):
            self._job.follow()
            self.descriptions = list(filter(None, self._job.ranks.gather(None)))
        return self

    # Acting

    def start_round(self, steps: range, opponent: Snapshots, *, ignores_observations: bool) -> None:
        """Sends the weights as they are now, with which the acting ranks take these steps meanwhile."""
        if not steps:
            return
        arguments = {"start": steps.start, "stop": steps.stop, "ignores_observations": ignores_observations}
        with self._reporter.timing("exchanging"), self._order(Order.COLLECT, arguments, snapshots=opponent):
            self._round_is_open = True

    def finish_round(self) -> Collected | None:
        """Waits for the steps, and returns this learner's rows. The first learner gets all finished episodes."""
        reporter = self._reporter
        if not self._round_is_open:
            with reporter.timing("waiting"):
                self._learners.follow(stoppable=True)
            return None
        self._round_is_open = False
        job = self._job
        with self._sharing_failures():
            with reporter.timing("waiting"):
                job.follow(stoppable=True)
            with reporter.timing("exchanging"):
                messages = job.ranks.scatter([b""] * job.ranks.size)[self._learners.ranks.size :]
                heads, bodies = zip(*map(parted, messages), strict=True)
                env_ids, rows = rows_from_bytes(bodies)
        reports = self._hear(heads)
        reporter.spent["acting"] += max((report.seconds for report in reports), default=0)
        reporter.exchanged_bytes["rows"] += sum(map(len, messages))
        episodes = [FinishedEpisode(*fields) for report in reports for fields in report.episodes]
        return Collected(env_ids, rows, episodes)

    def play(self, snapshots: Snapshots) -> list[PlayedEpisode]:
        with self._order(Order.PLAY, snapshots=snapshots):
            self._job.follow(stoppable=True)
            reports = self._hear(self._job.ranks.gather(None))
        return sorted(PlayedEpisode(*fields) for report in reports for fields in report.episodes)

    def pass_on_warnings(self, coordinator: Coordinator, console: Console) -> None:
        for warning in self._new_warnings:
            console.warn(warning)
        self._new_warnings = []

    def inputs(self, stored: Digests) -> list[Digests]:
        """Returns `Inputs.here` of each acting rank. Once one is lost, it is what they last said."""
        if not self._is_lost:
            with self._order(Order.INPUTS, {"stored": stored}):
                self._latest_inputs = self._job.ranks.gather(None)[self._learners.ranks.size :]
        return self._latest_inputs

    def _hear(self, answers: Sequence[Any]) -> list[Report]:
        reports = [Report(*fields) for fields in answers if fields]
        if self._learners.ranks.rank == 0:
            self._new_warnings += [warning for report in reports for warning in report.warnings]
            self.restarts = sum(report.restarts for report in reports)
        return reports

    # Ending

    def dismiss(self, summary: Summary | None, error: ReportedError | None) -> None:
        """Ends the job on the acting ranks with the learners' result. A signal to any rank then counts for all."""
        if self._is_lost:
            return
        failure = [error.exit_status, str(error)] if error else None
        with self._order(Order.END, {"summary": summary, "failure": failure}):
            self._job.share_signal()

    # Orders

    @contextlib.contextmanager
    def _order(
        self, order: Order, arguments: dict[str, Any] | None = None, *, snapshots: Snapshots | None = None
    ) -> Iterator[None]:
        """Sends an order. The block runs the learners' part of its collectives.

        With `snapshots`, even if there are none, the weights go along too.
        """
        with self._sharing_failures():
            self._abandon_round()
            message = b""
            if self._job.ranks.rank == 0:
                weights = b"" if snapshots is None else self._weights.read()
                if snapshots:
                    weights += pack(snapshot_arrays(snapshots))
                message = joined([order, arguments or {}], weights)
            message = self._job.ranks.send_from_first(message)
            if order is Order.COLLECT:
                self._reporter.exchanged_bytes["weights"] += len(message)
            yield

    def _abandon_round(self) -> None:
        """Stops the collecting of a round that the learners have left, as after a loss that is not finite."""
        if self._round_is_open:
            self._round_is_open = False
            abandoned: Future[None] = Future()
            abandoned.set_exception(ReportedError("The learners have left the round."))
            with contextlib.suppress(ReportedError):
                self._job.wait(abandoned)

    @contextlib.contextmanager
    def _sharing_failures(self) -> Iterator[None]:
        """Makes what all ranks of the job have raised together a stop or a failure of the learners."""
        try:
            yield
        except StoppedError:
            self._learners.cancel.set()
            raise
        except PeerLostError:
            self._is_lost = True
            if self._learners.ranks.size > 1:
                raise
            # A lone learner needs no collective to save all that it has.
            self.failed = True
            lost = PeerLostError("An acting rank died or stopped answering.")
            lost.only_on_this_rank = True
            self._learners.fail(lost)
        except ReportedError as error:
            if error is not self._job.failure:
                raise
            self.failed = True
            self._learners.fail(error)
