"""Where each array of a rank lives, and how its updates run, from its device and the job's."""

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
_SPARE_SHARE, _SPARE_BYTES = 0.25, 2 << 30


@dataclass(frozen=True)
class DevicePlan:
    placement: Placement
    # A chunk's updates all run, and after a halt change nothing, so that no GPU is asked in between.
    # It decides how many collectives there are, so it holds for all ranks if any has a GPU.
    # The replicas of one process always need it, because tf.distribute cannot sum inside a branch.
    masks_updates: bool = False
    free_bytes: int = 0  # this rank's share of its GPU's memory

    @classmethod
    def agree(cls, ranks: Ranks, placement: Placement) -> "DevicePlan":
        free = free_gpu_bytes(placement.ordinal) if placement.on_gpu else 0
        gpus = ranks.gather(placement.gpu)
        return cls(placement, any(gpus) or bool(placement.replicas), free // gpus.count(placement.gpu))

    @property
    def device(self) -> str:
        return self.placement.device

    def require_wanted_devices(self, config: Config) -> None:
        wishes = {"actors.policy_device": config.actors.policy_device, "replay.device": config.replay.device}
        for key, wanted in wishes.items():
            if wanted == "gpu" and not self.placement.on_gpu:
                raise InputError(f"{config.place(key)}: this rank has no GPU.")
        placement, replicas = self.placement, config.cluster.replicas
        if 0 < (found := len(placement.replicas)) < replicas:
            kind = "TPU core" if placement.on_tpu else "GPU" if placement.on_gpu else "logical CPU"
            has, cure = "TensorFlow sees", f"Use at most {found}."
            if kind == "logical CPU" or found < physical_gpus():
                has, cure = "this process has already set TensorFlow up with", "Train in a new process."
            raise InputError(
                f"{config.place('cluster.replicas')}: {replicas} replicas need a device each, and {has} "
                f"{found} {kind}{'s' * (found > 1)}. {cure}"
            )
        if placement.on_tpu and config.train.eager:
            raise InputError(f"{config.place('train.eager')}: a TPU runs only compiled code. Debug on a CPU.")

    def require_shareable_batch(self, config: Config, samples: int, steps: int = 1) -> None:
        """Each sample holds this many `steps`."""
        place, replicas = config.place("train.batch_size"), len(self.placement.replicas)
        batch = f"{samples} {'sequence' if steps > 1 else 'sample'}{'s' * (samples > 1)}"
        batch += f" of {steps} steps" * (steps > 1)
        if samples < replicas:
            raise InputError(f"{place}: {batch} cannot be shared among {replicas} replicas.")
        if self.placement.on_tpu and samples % replicas:
            raise InputError(
                f"{place}: a TPU's cores need equal parts of a batch, and {batch} are no multiple of "
                f"cluster.replicas, which is {replicas}."
            )

    def fit_threads(self, config: Config, task: TaskSpec, frame_stack: int) -> None:
        """Before the network is built."""
        from hvd_rl.networks.compiling import useful_threads  # imports TensorFlow

        batch = config.train.batch_size // config.cluster.replicas
        most = useful_threads(config.agent, task.observation, frame_stack, batch)
        if most and config.cluster.threads is None and not self.placement.on_gpu:
            limit_threads(most)

    def pipeline(
        self, config: Config, buffer: ReplayBuffer, task: TaskSpec, period: int, ranks: Ranks
    ) -> InputPipeline:
        """With a mirror of the store's observations on the GPU, if they are wanted there and fit."""
        names = [field.name for field in task.observation.fields]
        observation_bytes = sum(buffer.arrays[name].nbytes for name in names)
        wanted, free = config.replay.device, self.free_bytes
        if wanted == "gpu" and observation_bytes > free:
            raise InputError(
                f"{config.place('replay.device')}: this rank's observations need {bytes_text(observation_bytes)}, "
                f"and {self.placement.description} has {bytes_text(free)} free for it.\n"
                "Use replay.device=auto, or add GPUs."
            )
        fits = observation_bytes <= free - max(free * _SPARE_SHARE, _SPARE_BYTES)
        device_cache = (
            DeviceCache(buffer, names, self.device)
            if wanted == "gpu" or (wanted == "auto" and fits)
            else None
        )
        return InputPipeline(buffer, task.observation, period, ranks, self.device, device_cache)


def unmet_wishes(config: Config, placement: Placement) -> Iterator[str]:
    """TensorFlow keeps what it was first given in a process."""
    fixed = "has no effect: this process has already set TensorFlow up"
    if config.cluster.threads not in (None, placement.threads):
        yield f"{config.place('cluster.threads')} {fixed} with {placement.threads}."
    if not config.cluster.deterministic and (not placement.on_gpu or ops_are_deterministic()):
        why = f"{fixed} for determinism" if placement.on_gpu else "has no effect: this rank has no GPU"
        yield f"{config.place('cluster.deterministic')} {why}."
