"""Gathers what a job's env, dataset and earlier weights say of its task, and has `reconcile` decide it."""

from dataclasses import replace
from typing import NamedTuple

from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import Config
from hvd_rl.console import Console
from hvd_rl.datasets.schema.novelties import Novelties
from hvd_rl.datasets.spaces.reconcile import EnvFacts, PolicyFacts, reconcile
from hvd_rl.errors import InputError
from hvd_rl.replay.offline_data import OfflineData, load_and_reconcile
from hvd_rl.runs.policy_file import PolicyFile
from hvd_rl.specs.spaces import TaskSpec
from hvd_rl.training.envs import EnvFindings, objections_to_training


class SettledTask(NamedTuple):
    task: TaskSpec
    frame_stack: int
    data: OfflineData | None  # None for a job without a dataset


def settle_task(
    config: Config,
    env: tuple[TaskSpec, EnvFindings] | None,
    coordinator: Coordinator,
    console: Console,
    start: PolicyFile | None,
    resumed: TaskSpec | None = None,
    resumed_stack: int | None = None,
) -> SettledTask:
    """Returns the job's task and frame stack, and loads its dataset. All ranks have to call it together.

    `start` has the initial weights. `resumed` and `resumed_stack` are the task and the frame stack of the run that
    is resumed. Raises an InputError for a new run in an env that it would learn wrongly in.
    """
    policy = PolicyFacts(
        weights_task=coordinator.run_here(lambda: _as_labelled(start.task, config)) if start else None,
        # An env fixes the spaces, and a resumed run has what it began with.
        novelties=Novelties.NONE if env or resumed else Novelties.ACTIONS | Novelties.CATEGORIES,
        resumed_task=resumed,
        warm_started=bool(config.agent.initial_weights),
        recurrent=config.agent.memory != "none",
    )
    task = None
    env_facts = None
    usual_stack = 1
    if env:
        env_task, findings = env
        usual_stack = findings.usual_frame_stack
        env_facts = EnvFacts(env_task, collects=config.online)
        # This also refuses weights that do not fit the env before any time goes into a dataset.
        reconciled = coordinator.run_here(lambda: reconcile(env_facts, None, policy))
        for warning in reconciled.warnings:
            console.warn(warning)
        task = reconciled.task
        for objection in objections_to_training(config, env_task.action, findings.objections, task.action):
            if resumed is None:
                coordinator.fail(InputError(objection.text))
            console.warn(objection.as_warning)

    data = None
    if config.dataset.paths:
        task, data = load_and_reconcile(
            config.dataset, coordinator, console, env_facts, policy, obey_masks=bool(config.env.action_mask)
        )
        usual_stack = max(usual_stack, data.dataset.frame_stack or 1)
    assert task is not None
    if not task.action.labels and policy.weights_task and policy.weights_task.action.labels:
        task = replace(task, action=replace(task.action, labels=policy.weights_task.action.labels))

    trained_stack = start.frame_stack if start else resumed_stack
    return SettledTask(task, config.env.frame_stack or trained_stack or usual_stack, data)


def _as_labelled(trained: TaskSpec, config: Config) -> TaskSpec:
    """Returns a starting policy's task with the actions in `dataset.action_labels`, which may be in another order."""
    labels = tuple(config.dataset.action_labels or ())
    if not (labels and trained.action.labels):
        return trained
    if lacking := [label for label in trained.action.labels if label not in labels]:
        raise InputError(
            f"{config.place('dataset.action_labels')}: lacks {lacking[0]}, an action of agent.initial_weights."
        )
    return replace(trained, action=replace(trained.action, count=len(labels), labels=labels))
