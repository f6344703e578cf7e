"""The whole life of a rank that only acts: it carries out the learners' orders until they end the job."""

import contextlib
import socket
import time
from collections.abc import Callable
from typing import Any

from hvd_rl.agents.registry import make_agent
from hvd_rl.cluster.coordinator import Coordinator, StoppedError
from hvd_rl.cluster.devices import Placement, arithmetic_threads
from hvd_rl.cluster.scheduling import batch_scheduling
from hvd_rl.config.settings import Config
from hvd_rl.console import count_text
from hvd_rl.errors import InputError, JobError, NotMirroredError, ReportedError
from hvd_rl.runs import config_file
from hvd_rl.runs.array_files import unpack
from hvd_rl.runs.resume.inputs import Digests, Inputs
from hvd_rl.runs.resume.settling import settle_config
from hvd_rl.runs.snapshot_arrays import split_snapshots
from hvd_rl.runs.summary_file import Summary
from hvd_rl.specs.shares import share
from hvd_rl.specs.spaces import Feature, TaskSpec
from hvd_rl.training.acting_ranks.learner_side import require_same_job
from hvd_rl.training.acting_ranks.messages import FlatWeights, Order, Report, joined, parted, rows_as_bytes
from hvd_rl.training.device_plan import DevicePlan
from hvd_rl.training.envs import Envs, describe_envs
from hvd_rl.training.game_acting import make_acting

_ERRORS_BY_STATUS = {error.exit_status: error for error in (JobError, InputError, NotMirroredError)}


class ActingRank:
    """Each order's method runs the same collectives as its namesake in `ActingRanks`."""

    def __init__(
        self,
        given: Config,
        inputs: Inputs,
        placement: Placement,
        job: Coordinator,
        learner_count: int,
        start_envs: Callable[[Config, tuple[Feature, ...]], Envs],
        held: contextlib.ExitStack,
    ) -> None:
        """`held` releases what this rank takes, however the job ends."""
        self._config = given  # until it is settled
        self._inputs = inputs
        self._plan = DevicePlan(placement)
        self._job = job
        self._learner_count = learner_count
        self._start_envs = start_envs
        self._held = held
        self._reported_warnings: set[str] = set()

    def serve(self) -> Summary:
        """Returns the learners' summary, or raises their error."""
        job = self._job
        methods: dict[str, Callable[..., None]] = {
            Order.START: self._start,
            Order.DESCRIBE: self._describe,
            Order.BUILD: self._build,
            Order.COLLECT: self._collect,
            Order.PLAY: self._play,
            Order.INPUTS: self._tell_inputs,
        }
        while True:
            (order, arguments), weights = parted(job.ranks.send_from_first(b""))
            if order == Order.END:
                return self._end(**arguments)
            if weights:
                snapshots = self._weights.write(weights)
                self._acting.snapshots = split_snapshots(unpack(bytes(snapshots)))[0] if snapshots else {}
            try:
                methods[order](**arguments)
            except StoppedError:
                pass  # The learners have raised the same, and say what comes next.
            except ReportedError as error:
                if error is not job.failure:
                    raise

    def _start(self, earlier: list[Any], features: list[dict[str, Any]]) -> None:
        def settle() -> Config:
            stored = [
                config_file.from_data(data, "a run's config.yaml") if data else None for data in earlier
            ]
            return settle_config(self._config, *stored)

        def start_envs() -> Envs:
            self._plan.require_wanted_gpu(self._config, "actors.policy_device")
            return self._start_envs(self._config, tuple(map(Feature.from_json, features)))

        self._config = self._job.run_here(settle)
        require_same_job(self._config, self._job)
        self._envs = self._job.run_here(start_envs)
        self._job.run_in_background(self._inputs.read)
        if not self._plan.placement.on_gpu:
            self._held.enter_context(batch_scheduling(self._envs.pids))

    def _describe(self) -> None:
        describe_envs(self._config, self._envs.pools, self._job)
        self._job.ranks.gather(self._report([]))

    def _build(self, task: dict[str, Any], frame_stack: int) -> None:
        config = self._config
        envs = self._envs

        def build() -> None:
            spec = TaskSpec.from_json(task)
            agent = make_agent(config.agent)
            self._plan.fit_threads(config, spec, frame_stack)
            envs.prepare(frame_stack, agent.state_size)
            network = agent.network(spec, frame_stack, 0)
            self._weights = FlatWeights(network)
            self._acting = make_acting(config, network, envs, self._plan, self._job)

        self._job.run_here(build)
        self._job.ranks.gather(
            f"rank {self._job.ranks.rank} on {socket.gethostname()}: {self._plan.placement.description}, "
            f"{count_text(arithmetic_threads(), 'thread')}, acts in {count_text(len(envs.ids), 'env')}"
        )

    def _collect(self, start: int, stop: int, ignores_observations: bool) -> None:
        def collect() -> list[bytes]:
            began = time.monotonic()
            self._acting.refresh(ignores_observations=ignores_observations)
            env_ids, rows, episodes = self._acting.collect(range(start, stop))
            report = self._report(episodes, time.monotonic() - began)
            messages = [b""] * self._job.ranks.size
            for learner in range(self._learner_count):
                its_envs = share(self._config.actors.envs, self._learner_count, learner)
                body = rows_as_bytes(env_ids, rows, its_envs)
                messages[learner] = joined(report if learner == 0 else None, body)
            return messages

        self._job.ranks.scatter(self._job.run_in_background(collect, supervised=False))

    def _play(self) -> None:
        self._acting.refresh()
        episodes = self._job.run_in_background(self._acting.play_share, supervised=False)
        self._job.ranks.gather(self._report(episodes))

    def _tell_inputs(self, stored: Digests) -> None:
        self._inputs.continue_from(stored)
        self._job.ranks.gather(self._inputs.here())

    def _report(self, episodes: list[Any], seconds: float = 0) -> Report:
        warnings = [warning for warning in self._envs.warnings if warning not in self._reported_warnings]
        self._reported_warnings.update(warnings)
        return Report(episodes, seconds, warnings, self._envs.restarts)

    def _end(self, summary: Summary | None, failure: tuple[int, str] | None) -> Summary:
        self._job.share_signal()
        if failure:
            status, text = failure
            self._job.fail(_ERRORS_BY_STATUS[status](text))
        assert summary is not None
        return summary
