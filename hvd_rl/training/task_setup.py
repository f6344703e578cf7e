"""Settles a job's task from its env, its dataset and the policy that it starts from."""

from dataclasses import replace

from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import Config
from hvd_rl.console import Console
from hvd_rl.errors import InputError
from hvd_rl.experience.offline_data import OfflineData, load_data
from hvd_rl.experience.task_matching import require_same_task
from hvd_rl.runs.policy_file import PolicyFile
from hvd_rl.specs.spaces import TaskSpec


def settle_task(
    config: Config,
    env: tuple[TaskSpec, int] | None,
    coordinator: Coordinator,
    console: Console,
    start: PolicyFile | None,
) -> tuple[TaskSpec, int, OfflineData | None]:
    """`env` is the env's task and usual frame stack. Returns those of the job, and its data."""
    task, usual_stack = env or (None, None)
    name = "the env" if task else "agent.initial_weights"
    if start and task:
        env_task = task
        coordinator.each(
            lambda: require_same_task(start.task, env_task, ("agent.initial_weights", "the env"))
        )
        task = replace(task, observation=replace(task.observation, features=start.task.observation.features))
    data, saved = None, start.task if start else None
    if config.dataset.paths:
        data = load_data(config.dataset, coordinator, console, task or saved, name, saved)
        usual_stack = max(data.dataset.frame_stack or 1, usual_stack or 1)
        if config.online and task and data.task.observation.fields != task.observation.fields:
            coordinator.fail(
                InputError(f"{data.dataset.name}: holds floats, which cannot join the env's integers.")
            )
        masked = task.masked if task and config.online else data.task.masked
        task = replace(data.task, masked=masked)
    assert task is not None
    return task, config.env.frame_stack or (start and start.frame_stack) or usual_stack or 1, data
