"""The lines that a job begins with: what it trains, what each rank has, and warnings about its settings."""

import socket
from pathlib import Path

from hvd_rl import __version__
from hvd_rl.agents.unused_settings import setting_warnings
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.devices import UNUSED_GPU, UNUSED_GPU_CURE, Placement, arithmetic_threads, misses_a_gpu
from hvd_rl.config.settings import Config
from hvd_rl.console import Console, count_text
from hvd_rl.learner.strategy import Strategy
from hvd_rl.training.device_plan import unmet_wishes
from hvd_rl.training.schedule import Schedule
from hvd_rl.training.state import TrainerState


def say_header(
    config: Config,
    run: Path,
    state: TrainerState,
    placement: Placement,
    strategy: Strategy,
    ranks: Ranks,
    acting_lines: list[str],
    console: Console,
) -> None:
    """All learners call this together. `acting_lines` describe the ranks that only act."""
    layout = count_text(ranks.size, "rank")
    if acting_lines:
        layout = f"{count_text(ranks.size, 'learner')} and {count_text(len(acting_lines), 'acting rank')}"
    subject = (config.env.factory or config.env.id) if config.online else ", ".join(config.dataset.paths)
    console.say(
        f"hvd_rl {__version__}: {config.agent.name} on {subject}, {layout}, into {run}\n"
        f"{_describe_work(config, state)}"
    )
    batch = len(state.update_loop.samples) * state.sampler.sample_steps(config)
    rank_line = (
        f"rank {ranks.rank} on {socket.gethostname()}: {placement.description}, "
        f"{count_text(arithmetic_threads(), 'thread')}, batch {batch}, {state.contents}"
    )
    console.say("\n".join([*ranks.gather(rank_line), *acting_lines, strategy.description]).rstrip())

    for host in ranks.gather(socket.gethostname() if misses_a_gpu() else None):
        if host:
            console.warn(f"{host} trains on its CPU: {UNUSED_GPU}. {UNUSED_GPU_CURE}")
    for warning in [*setting_warnings(config), *unmet_wishes(config, placement)]:
        console.warn(warning)
    period_key = "evaluation.every_env_steps" if config.online else "evaluation.every_updates"
    if config.train.stop_at_return is not None and config.value(period_key) is None:
        console.warn(f"train.stop_at_return has no effect: only the end is evaluated. Set {period_key}.")


def _describe_work(config: Config, state: TrainerState) -> str:
    schedule = Schedule(config)
    network = state.learner.network
    weights = sum(int(weight.numpy().size) for weight in network.trainable_weights)
    text = (
        f"{schedule.total_updates:,} updates of batch {config.train.batch_size:,}, "
        f"network {network.name} with {weights:,} weights"
    )
    if config.online:
        text = f"{schedule.length:,} env steps, {text}"
    if config.agent.recurrent:
        steps = state.sampler.sample_steps(config)
        text += f", its {config.agent.memory.upper()} included, in sequences of {steps:,} steps"
    return text
