"""Decides where a rank's arrays live and how its updates run, and refuses what its devices cannot do."""

from collections.abc import Iterator
from dataclasses import dataclass

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.cuda import free_gpu_bytes
from hvd_rl.cluster.devices import (
    Placement,
    limit_threads,
    ops_are_deterministic,
    physical_gpus,
)
from hvd_rl.config.settings import Config
from hvd_rl.console import bytes_text
from hvd_rl.errors import InputError
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.device_cache import DeviceCache
from hvd_rl.replay.input_pipeline import InputPipeline
from hvd_rl.specs.spaces import TaskSpec

# What `replay.device=auto` leaves to networks and batches: this share of the free memory, and at least this much.
_SPARE_SHARE = 0.25
_SPARE_BYTES = 2 << 30


@dataclass(frozen=True)
class DevicePlan:
    """A rank's devices, and what follows from those of the whole job."""

    placement: Placement
    # Whether all updates of a chunk run, and those after a halt change nothing, so that the host need not wait for a
    # GPU in between. That decides how many collectives there are, so it holds for all ranks if any has a GPU.
    # The replicas of one process always need it, because tf.distribute cannot sum inside a branch.
    masks_updates: bool = False
    free_bytes: int = 0  # this rank's share of its GPU's memory

    @classmethod
    def agree(cls, ranks: Ranks, placement: Placement) -> "DevicePlan":
        """Returns this rank's plan. All ranks call this together."""
        gpu_free_bytes = free_gpu_bytes(placement.ordinal) if placement.on_gpu else 0
        gpu_of_each_rank = ranks.gather(placement.gpu)
        ranks_on_this_gpu = gpu_of_each_rank.count(placement.gpu)
        return cls(
            placement,
            masks_updates=any(gpu_of_each_rank) or bool(placement.replicas),
            free_bytes=gpu_free_bytes // ranks_on_this_gpu,
        )

    @property
    def device(self) -> str:
        return self.placement.device

    def require_wanted_gpu(self, config: Config, key: str) -> None:
        if config.value(key) == "gpu" and not self.placement.on_gpu:
            raise InputError(f"{config.place(key)}: this rank has no GPU.")

    def require_wanted_devices(self, config: Config, *, acts: bool = True) -> None:
        """Raises InputError if the config asks a learner for something that its devices cannot give."""
        if acts:
            self.require_wanted_gpu(config, "actors.policy_device")
        self.require_wanted_gpu(config, "replay.device")
        if 0 < len(self.placement.replicas) < config.cluster.replicas:
            raise self._too_few_devices(config)
        if self.placement.on_tpu and config.train.eager:
            raise InputError(f"{config.place('train.eager')}: a TPU runs only compiled code. Debug on a CPU.")

    def _too_few_devices(self, config: Config) -> InputError:
        count = len(self.placement.replicas)
        if self.placement.on_tpu:
            kind = "TPU core"
        elif self.placement.on_gpu:
            kind = "GPU"
        else:
            kind = "logical CPU"
        devices = f"{count} {kind}s" if count > 1 else f"{count} {kind}"
        a_new_process_would_have_more = kind == "logical CPU" or count < physical_gpus()
        if a_new_process_would_have_more:
            reason = f"this process has already set TensorFlow up with {devices}. Train in a new process."
        else:
            reason = f"TensorFlow sees {devices}. Use at most {count}."
        return InputError(
            f"{config.place('cluster.replicas')}: {config.cluster.replicas} replicas need a device each, "
            f"and {reason}"
        )

    def require_shareable_batch(self, config: Config, samples: int, steps: int = 1) -> None:
        """Raises InputError unless the replicas can share a batch of `samples`, each of this many `steps`."""
        place = config.place("train.batch_size")
        replicas = len(self.placement.replicas)
        batch = _describe_batch(samples, steps)
        if samples < replicas:
            raise InputError(f"{place}: {batch} cannot be shared among {replicas} replicas.")
        if self.placement.on_tpu and samples % replicas:
            raise InputError(
                f"{place}: a TPU's cores need equal parts of a batch, and {batch} are no multiple of "
                f"cluster.replicas, which is {replicas}."
            )

    def fit_threads(self, config: Config, task: TaskSpec, frame_stack: int) -> None:
        """Uses fewer CPU threads where the network is too small to gain from more. Call it before that is built."""
        from hvd_rl.networks.compiling import useful_threads  # imports TensorFlow

        batch_per_replica = config.train.batch_size // config.cluster.replicas
        threads = useful_threads(config.agent, task.observation, frame_stack, batch_per_replica)
        if threads and config.cluster.threads is None and not self.placement.on_gpu:
            limit_threads(threads)

    def pipeline(
        self, config: Config, buffer: ReplayBuffer, task: TaskSpec, period: int, ranks: Ranks
    ) -> InputPipeline:
        """Returns the input pipeline, with a cache of the observations on the GPU if they belong there."""
        columns = [field.name for field in task.observation.fields]
        observation_bytes = sum(buffer.arrays[column].nbytes for column in columns)
        device_cache = None
        if self._caches_observations(config, observation_bytes):
            device_cache = DeviceCache(buffer, columns, self.device)
        return InputPipeline(buffer, task.observation, period, ranks, self.device, device_cache)

    def _caches_observations(self, config: Config, observation_bytes: int) -> bool:
        """Returns whether `replay.device` puts them on the GPU. Raises InputError if it must, and they do not fit."""
        if config.replay.device == "cpu":
            return False
        if config.replay.device == "auto":
            spare_bytes = max(self.free_bytes * _SPARE_SHARE, _SPARE_BYTES)
            return observation_bytes <= self.free_bytes - spare_bytes
        if observation_bytes > self.free_bytes:
            raise InputError(
                f"{config.place('replay.device')}: this rank's observations need {bytes_text(observation_bytes)}, "
                f"and {self.placement.description} has {bytes_text(self.free_bytes)} free for it.\n"
                "Use replay.device=auto, or add GPUs."
            )
        return True


def _describe_batch(samples: int, steps: int) -> str:
    plural = "s" if samples > 1 else ""
    if steps > 1:
        return f"{samples} sequence{plural} of {steps} steps"
    return f"{samples} sample{plural}"


def unmet_wishes(config: Config, placement: Placement) -> Iterator[str]:
    """Yields a warning for each `cluster` setting that has no effect on this rank.

    TensorFlow keeps the threads and the determinism that it was first given in a process.
    """
    already_set_up = "has no effect: this process has already set TensorFlow up"
    if config.cluster.threads not in (None, placement.threads):
        yield f"{config.place('cluster.threads')} {already_set_up} with {placement.threads}."
    if not config.cluster.deterministic:
        place = config.place("cluster.deterministic")
        if not placement.on_gpu:
            yield f"{place} has no effect: this rank has no GPU."
        elif ops_are_deterministic():
            yield f"{place} {already_set_up} for determinism."
