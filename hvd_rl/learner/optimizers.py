"""Optimizers and their learning-rate schedules."""

import functools
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from hvd_rl.agents.agent import Objective
from hvd_rl.config.settings import OptimizerSettings
from hvd_rl.errors import InputError, suggestion
from hvd_rl.networks.weights import SavedVariable, made_unique, under, without_counter
from hvd_rl.user_code import describe_exception, load_callable

_RMSPROP_DECAY = 0.95


class _CentredRMSprop(keras.optimizers.RMSprop):
    """Keras' update can take the root of a variance that rounding made negative, and has one epsilon place."""

    def __init__(self, *, epsilon_inside_root: bool, epsilon: float, **options: Any) -> None:
        if options.get("momentum"):
            raise ValueError("it has no momentum; Keras' own, optimizer.name=RMSprop, does")
        options = {"rho": _RMSPROP_DECAY} | options
        super().__init__(name="centred_rmsprop", centered=True, epsilon=epsilon, **options)
        self._inside = epsilon_inside_root

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: Any) -> None:
        index = self._get_variable_index(variable)
        square, mean = self._velocities[index], self._average_gradients[index]
        self.assign(square, self.rho * square + (1 - self.rho) * tf.square(gradient))
        self.assign(mean, self.rho * mean + (1 - self.rho) * gradient)
        variance = tf.maximum(square - tf.square(mean), 0.0)
        scale = tf.sqrt(variance + self.epsilon) if self._inside else tf.sqrt(variance) + self.epsilon
        self.assign_sub(variable, learning_rate * gradient / scale)


class _OverRun(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, schedule: Any, period: int, skipped: Any) -> None:
        self._schedule, self._period, self._skipped = schedule, period, skipped

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        return self._schedule(step * self._period + self._skipped)


class Optimizer:
    """A Keras optimizer, built for the weights that it trains."""

    def __init__(self, rule: keras.optimizers.Optimizer, weights: Sequence[Any]) -> None:
        self.rule, self.weights = rule, list(weights)
        rule.build(self.weights)

    def squared_norms(self, gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [tf.reduce_sum(tf.square(gradient)) for gradient in gradients]

    def apply(self, gradients: Sequence[tf.Tensor]) -> None:
        self.rule.apply(gradients, self.weights)

    @property
    def variables(self) -> list[Any]:
        """Those that a step changes, besides the weights."""
        return self.rule.variables

    def saved_variables(self, weight_names: Mapping[int, str]) -> dict[str, SavedVariable]:
        """Returns what a checkpoint holds of it. `weight_names` has each weight's name, by the weight's `id`."""
        names = [weight_names[id(weight)] for weight in self.weights]
        return name_variables(self.rule, self.weights, names)


def name_variables(
    rule: keras.optimizers.Optimizer, weights: Sequence[keras.Variable], weight_names: Sequence[str]
) -> dict[str, keras.Variable]:
    """Returns the variables of a rule that was built for `weights`, with names such as `WEIGHT/momentum`.

    Keras calls a weight's moment by that weight's path, which counts the layers of the whole process. Two weights
    may have the same path, and then their moments come in the same order as they do.
    """
    names_by_prefix = defaultdict(list)
    for weight, name in zip(weights, weight_names, strict=True):
        names_by_prefix[f"{weight.path.replace('/', '_')}_"].append(name)
    repeats: Counter[str] = Counter()
    names = []
    for variable in rule.variables:
        prefix = max(filter(variable.name.startswith, names_by_prefix), key=len, default=None)
        if prefix is None:
            names.append(without_counter(variable.name))
        else:
            owners = names_by_prefix[prefix]
            names.append(
                f"{owners[repeats[variable.name] % len(owners)]}/{variable.name.removeprefix(prefix)}"
            )
            repeats[variable.name] += 1
    return dict(zip(made_unique(names), rule.variables, strict=True))


MakeOptimizer = Callable[[keras.optimizers.Optimizer, Sequence[Any]], Optimizer]


class _TwoRates(Optimizer):
    """Stands for the `scheduled` optimizer, but leaves the weights that are `undecayed` to a `constant` one."""

    def __init__(
        self,
        scheduled: keras.optimizers.Optimizer,
        constant: keras.optimizers.Optimizer,
        weights: Sequence[Any],
        undecayed: Sequence[bool],
    ) -> None:
        self.rule, self.weights, self._undecayed = scheduled, list(weights), undecayed
        scheduled_weights, constant_weights = _split(weights, undecayed)
        self._scheduled = Optimizer(scheduled, scheduled_weights)
        self._constant = Optimizer(constant, constant_weights)

    def apply(self, gradients: Sequence[tf.Tensor]) -> None:
        scheduled, constant = _split(gradients, self._undecayed)
        self._scheduled.apply(scheduled)
        self._constant.apply(constant)

    @property
    def variables(self) -> list[Any]:
        return [*self._scheduled.variables, *self._constant.variables]

    def saved_variables(self, weight_names: Mapping[int, str]) -> dict[str, SavedVariable]:
        undecayed = under("undecayed", self._constant.saved_variables(weight_names))
        return self._scheduled.saved_variables(weight_names) | undecayed


def _split(values: Sequence[Any], marks: Sequence[bool]) -> tuple[list[Any], list[Any]]:
    """Returns the values without a mark, and those with one."""
    pairs = list(zip(values, marks, strict=True))
    return [value for value, mark in pairs if not mark], [value for value, mark in pairs if mark]


def optimizer_of(
    objective: Objective, undecayed: Sequence[Any], total_updates: int, skipped: Any, make: MakeOptimizer
) -> Optimizer:
    """Returns the objective's optimizer. Its variables do not depend on the schedule, which a run may change."""
    settings, identities = objective.optimizer, set(map(id, undecayed))
    marks = [id(weight) in identities for weight in objective.weights]
    scheduled = build_optimizer(settings, total_updates, objective.period, skipped)
    if not any(marks):
        return make(scheduled, objective.weights)
    constant = build_optimizer(settings.model_copy(update={"schedule": "constant"}), total_updates)
    if all(marks):
        return make(constant, objective.weights)
    return _TwoRates(scheduled, constant, objective.weights, marks)


def is_elementwise(rule: keras.optimizers.Optimizer) -> bool:
    """Returns whether a weight's step is known to depend on nothing but that weight's own gradients."""
    kinds = keras.optimizers.Adam, keras.optimizers.AdamW, keras.optimizers.RMSprop, _CentredRMSprop
    return type(rule) in kinds and not (rule.clipnorm or rule.global_clipnorm or rule.use_ema)


def build_optimizer(
    settings: OptimizerSettings, total_updates: int, period: int = 1, skipped: Any = 0
) -> keras.optimizers.Optimizer:
    """It steps once in `period` updates. The variable `skipped` holds the updates that the run has left out."""
    first, last = settings.learning_rate, settings.final_learning_rate
    updates = settings.decay_updates or max(total_updates, 1)
    # A constant rate is a schedule too, so that every optimizer has the same variables to save.
    rate = (
        keras.optimizers.schedules.CosineDecay(first, updates, alpha=last / first)
        if settings.schedule == "cosine"
        else keras.optimizers.schedules.PolynomialDecay(
            first, updates, last if settings.schedule == "linear" else first
        )
    )
    rate = _OverRun(rate, period, skipped)
    make = _optimizer_class(settings.name)
    try:
        epsilon = {"epsilon": settings.epsilon} if "epsilon" in inspect.signature(make).parameters else {}
        optimizer = make(learning_rate=rate, **epsilon | settings.kwargs)
    except Exception as error:
        raise InputError(f"optimizer.kwargs: {settings.name} raised {describe_exception(error)}") from None
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise InputError(
            f"optimizer.name: {settings.name} gave a {type(optimizer).__name__}, not a Keras optimizer."
        )
    if optimizer.gradient_accumulation_steps:
        raise InputError("optimizer.kwargs: in place of gradient_accumulation_steps, raise train.batch_size.")
    return optimizer


def _optimizer_class(name: str) -> Callable[..., Any]:
    if ":" in name:
        return load_callable(name, "optimizer.name")
    if name in ("rmsprop", "rmsprop_torch"):
        return functools.partial(_CentredRMSprop, epsilon_inside_root=name == "rmsprop")
    known = {
        title.lower(): kind
        for title, kind in vars(keras.optimizers).items()
        if isinstance(kind, type) and "learning_rate" in inspect.signature(kind).parameters
    }
    if name.lower() not in known:
        names = ", ".join(sorted([*known, "rmsprop_torch"]))
        raise InputError(f"optimizer.name: {name!r} is none of {names}.{suggestion(name.lower(), known)}")
    return known[name.lower()]
