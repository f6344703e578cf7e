"""Settles a job's task from its env, its dataset and the policy that it starts from."""

from dataclasses import replace
from functools import partial

from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import Config
from hvd_rl.console import Console
from hvd_rl.datasets.spaces.task_matching import (
    acting_within,
    as_trained,
    require_known_values,
    require_same_task,
)
from hvd_rl.errors import InputError
from hvd_rl.replay.offline_data import OfflineData, load_data
from hvd_rl.runs.policy_file import PolicyFile
from hvd_rl.specs.spaces import TaskSpec


def settle_task(
    config: Config,
    env: tuple[TaskSpec, int] | None,
    coordinator: Coordinator,
    console: Console,
    start: PolicyFile | None,
    resumed: TaskSpec | None = None,
) -> tuple[TaskSpec, int, OfflineData | None]:
    """`env` is the env's task and usual frame stack. Returns those of the job, and its data.

    `resumed` is the task of the run that goes on. It keeps whatever the env or the data would leave open.
    """
    task, usual_stack = env or (None, None)
    saved = start.task if start else None
    if task and saved:
        task = replace(task, action=acting_within(saved.action, task.action, console.warn))
    if task and saved and not resumed:
        coordinator.each(partial(_require_fit, saved, task))
    if task and (trained := resumed or saved):
        own = task.observation
        # With neither a policy nor a log to inherit them from, other scales or codes are a change of the env.
        inherits = saved or config.dataset.paths or config.agent.initial_weights
        observation = as_trained(own, trained.observation) if inherits else own.read_as(trained.observation)
        task = replace(task, observation=observation)
    data = None
    if config.dataset.paths:
        name = "the env" if task else "the run that is resumed" if resumed else "agent.initial_weights"
        masks = resumed.masked if resumed else config.env.action_mask
        wanted = task or resumed or saved
        # A table keeps the columns that the run began with, even if a new run would choose others.
        encoding = resumed if resumed and resumed.observation.features else saved
        data = load_data(config.dataset, coordinator, console, wanted, name, encoding, masks=masks)
        usual_stack = max(data.dataset.frame_stack or 1, usual_stack or 1)
        if config.online and task and data.task.observation.fields != task.observation.fields:
            coordinator.fail(
                InputError(f"{data.dataset.name}: holds floats, which cannot join the env's integers.")
            )
        # A policy that is scored under masks has to take them wherever it is used, even if the log has none.
        masked = data.task.masked or (masks and bool(wanted and wanted.masked))
        task = replace(data.task, masked=task.masked if task and config.online else masked)
        task = task.read_as(resumed) if resumed else task
        if config.agent.memory != "none":
            task = replace(task, row_order=data.dataset.row_order)
    assert task is not None
    return task, config.env.frame_stack or (start and start.frame_stack) or usual_stack or 1, data


def _require_fit(policy: TaskSpec, env: TaskSpec) -> None:
    require_same_task(policy, env, ("agent.initial_weights", "the env"))
    require_known_values(policy.observation, env.observation, "agent.initial_weights")
