"""Optimizers and their learning-rate schedules."""

import functools
import inspect
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf
from keras.optimizers.schedules import CosineDecay, LearningRateSchedule, PolynomialDecay

from hvd_rl.agents.agent import Objective
from hvd_rl.arguments import as_declared
from hvd_rl.config.settings import OptimizerSettings
from hvd_rl.errors import InputError, suggestion
from hvd_rl.networks.weights import SavedVariable, made_unique, under, without_counter
from hvd_rl.user_code import describe_exception, load_callable

_RMSPROP_DECAY = 0.95
T = TypeVar("T")


class _CentredRMSprop(keras.optimizers.RMSprop):
    """Centred RMSprop, with epsilon inside the root as in DQN, or outside it as in PyTorch.

    Keras' own has only the first form, and can take the root of a variance that rounding has made negative.
    `tests/learner/test_private_apis.py` pins the private names through which this one reaches the moments.
    """

    def __init__(self, *, epsilon_inside_root: bool, epsilon: float, **options: Any) -> None:
        if options.get("momentum"):
            raise ValueError("it has no momentum; Keras' own, optimizer.name=RMSprop, does")
        options = {"rho": _RMSPROP_DECAY} | options
        super().__init__(name="centred_rmsprop", centered=True, epsilon=epsilon, **options)
        self._epsilon_inside_root = epsilon_inside_root

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        index = self._get_variable_index(variable)
        square = self._velocities[index]
        mean = self._average_gradients[index]
        self.assign(square, self.rho * square + (1 - self.rho) * tf.square(gradient))
        self.assign(mean, self.rho * mean + (1 - self.rho) * gradient)
        variance = tf.maximum(square - tf.square(mean), 0.0)
        epsilon = self.epsilon
        scale = tf.sqrt(variance + epsilon) if self._epsilon_inside_root else tf.sqrt(variance) + epsilon
        self.assign_sub(variable, learning_rate * gradient / scale)


class _RAdam(keras.optimizers.Adam):
    """Rectified Adam (Liu et al., 2020), which takes plain momentum steps until it can trust its mean squares."""

    def __init__(self, *, epsilon: float, **options: Any) -> None:
        if options.get("amsgrad"):
            raise ValueError("it has no amsgrad")
        super().__init__(name="radam", epsilon=epsilon, **options)

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        index = self._get_variable_index(variable)
        mean = self._momentums[index]
        square = self._velocities[index]
        self.assign_add(mean, (1 - self.beta_1) * (gradient - mean))
        self.assign_add(square, (1 - self.beta_2) * (tf.square(gradient) - square))

        step = tf.cast(self.iterations + 1, tf.float32)
        unbiased_mean = mean / (1 - self.beta_1**step)
        square_share = -tf.math.expm1(step * math.log(self.beta_2))  # 1 - beta_2 ** step, with all its digits
        longest = 2 / (1 - self.beta_2) - 1
        length = longest - 2 * step * (1 - square_share) / square_share  # of the equivalent plain average
        rectifier_squared = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
        scale = tf.sqrt(tf.maximum(rectifier_squared, 0.0)) / (tf.sqrt(square / square_share) + self.epsilon)
        self.assign_sub(variable, learning_rate * unbiased_mean * tf.where(length > 5, scale, 1.0))


class _ByJobUpdates(LearningRateSchedule):
    """Reads a schedule at the job's count of updates, which may be ahead of the optimizer's count of steps."""

    def __init__(self, schedule: LearningRateSchedule, period: int, offset: tf.Variable | int) -> None:
        self._schedule = schedule
        self._period = period
        self._offset = offset

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        return self._schedule(step * self._period + self._offset)


class Optimizer:
    """A Keras optimizer, which is called its `rule`, built for the weights that it trains."""

    def __init__(self, rule: keras.optimizers.Optimizer, weights: Sequence[keras.Variable]) -> None:
        self.rule = rule
        self.weights = list(weights)
        rule.build(self.weights)

    def squared_norms(self, gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Returns the squared norm of each weight's gradient."""
        return [tf.reduce_sum(tf.square(gradient)) for gradient in gradients]

    def apply(self, gradients: Sequence[tf.Tensor]) -> None:
        self.rule.apply(gradients, self.weights)

    @property
    def rules(self) -> list[keras.optimizers.Optimizer]:
        """All the Keras optimizers that a step calls."""
        return [self.rule]

    @property
    def variables(self) -> list[keras.Variable]:
        """The variables that a step changes, besides the weights."""
        return [variable for rule in self.rules for variable in rule.variables]

    def saved_variables(self, weight_names: Mapping[int, str]) -> dict[str, SavedVariable]:
        """Returns what a checkpoint holds of it. `weight_names` has each weight's name, by the weight's `id`."""
        names = [weight_names[id(weight)] for weight in self.weights]
        return name_variables(self.rule, self.weights, names)

    def moments(self) -> Iterator[tuple[keras.Variable, keras.Variable]]:
        """Yields each variable that this rank keeps for a weight, after that weight."""
        return moments_of(self.rule, self.weights, self.weights)


class FirstMoments:
    """Remembers what the moments of new optimizers are filled with, which is 0 in all but a few."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._by_weight = defaultdict(list)
        for optimizer in optimizers:
            for weight, moment in optimizer.moments():
                self._by_weight[id(weight)].append((moment, moment.numpy().flat[0]))

    def restore(self, weights: Sequence[keras.Variable]) -> None:
        """The optimizers' counts of steps go on."""
        for weight in weights:
            for moment, first_value in self._by_weight[id(weight)]:
                moment.assign(tf.fill(moment.shape, first_value))


def moments_of(
    rule: keras.optimizers.Optimizer, weights: Sequence[keras.Variable], stepped: Sequence[keras.Variable]
) -> Iterator[tuple[keras.Variable, keras.Variable]]:
    """Yields `Optimizer.moments`, for a rule that was built for `stepped` in place of `weights`."""
    places = [str(place) for place in range(len(weights))]
    for name, variable in name_variables(rule, stepped, places).items():
        place, _, moment_name = name.partition("/")
        if moment_name:
            yield weights[int(place)], variable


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
        if prefix is None:  # it belongs to no weight, as the count of steps does
            names.append(without_counter(variable.name))
        else:
            owners = names_by_prefix[prefix]
            owner = owners[repeats[variable.name] % len(owners)]
            names.append(f"{owner}/{variable.name.removeprefix(prefix)}")
            repeats[variable.name] += 1
    return dict(zip(made_unique(names), rule.variables, strict=True))


MakeOptimizer = Callable[[keras.optimizers.Optimizer, Sequence[keras.Variable]], Optimizer]


class _TwoRates(Optimizer):
    """Stands for the `scheduled` optimizer, but leaves the weights that are `undecayed` to a `constant` one."""

    def __init__(
        self,
        scheduled: keras.optimizers.Optimizer,
        constant: keras.optimizers.Optimizer,
        weights: Sequence[keras.Variable],
        undecayed: Sequence[bool],
    ) -> None:
        self.rule = scheduled
        self.weights = list(weights)
        self._undecayed = undecayed
        scheduled_weights, constant_weights = _split(weights, undecayed)
        self._scheduled = Optimizer(scheduled, scheduled_weights)
        self._constant = Optimizer(constant, constant_weights)

    def apply(self, gradients: Sequence[tf.Tensor]) -> None:
        scheduled, constant = _split(gradients, self._undecayed)
        self._scheduled.apply(scheduled)
        self._constant.apply(constant)

    @property
    def rules(self) -> list[keras.optimizers.Optimizer]:
        return [self._scheduled.rule, self._constant.rule]

    def saved_variables(self, weight_names: Mapping[int, str]) -> dict[str, SavedVariable]:
        undecayed = under("undecayed", self._constant.saved_variables(weight_names))
        return self._scheduled.saved_variables(weight_names) | undecayed

    def moments(self) -> Iterator[tuple[keras.Variable, keras.Variable]]:
        yield from self._scheduled.moments()
        yield from self._constant.moments()


def _split(values: Sequence[T], marks: Sequence[bool]) -> tuple[list[T], list[T]]:
    """Returns the values without a mark, and those with one."""
    pairs = list(zip(values, marks, strict=True))
    return [value for value, mark in pairs if not mark], [value for value, mark in pairs if mark]


def optimizer_of(
    objective: Objective,
    undecayed: Sequence[keras.Variable],
    total_updates: int,
    schedule_offset: tf.Variable,
    make_optimizer: MakeOptimizer,
) -> Optimizer:
    """Returns the objective's optimizer. Its variables do not depend on the schedule, which a run may change."""
    settings = objective.optimizer
    undecayed_ids = {id(weight) for weight in undecayed}
    are_undecayed = [id(weight) in undecayed_ids for weight in objective.weights]
    scheduled = build_optimizer(settings, total_updates, objective.period, schedule_offset)
    if not any(are_undecayed):
        return make_optimizer(scheduled, objective.weights)
    constant = build_optimizer(settings.model_copy(update={"schedule": "constant"}), total_updates)
    if all(are_undecayed):
        return make_optimizer(constant, objective.weights)
    return _TwoRates(scheduled, constant, objective.weights, are_undecayed)


def is_elementwise(rule: keras.optimizers.Optimizer) -> bool:
    """Returns whether a weight's step is known to depend on nothing but that weight's own gradients."""
    kinds = keras.optimizers.Adam, keras.optimizers.AdamW, keras.optimizers.RMSprop, _CentredRMSprop, _RAdam
    return type(rule) in kinds and not (rule.clipnorm or rule.global_clipnorm or rule.use_ema)


def build_optimizer(
    settings: OptimizerSettings, total_updates: int, period: int = 1, schedule_offset: tf.Variable | int = 0
) -> keras.optimizers.Optimizer:
    """Returns the Keras optimizer that the settings name, for one step in every `period` updates.

    `schedule_offset` holds the job's updates that this optimizer has had no part in.
    """
    learning_rate = _ByJobUpdates(_schedule(settings, total_updates), period, schedule_offset)
    factory = _optimizer_factory(settings.name)
    try:
        takes_epsilon = "epsilon" in inspect.signature(factory).parameters
        options: dict[str, Any] = {"epsilon": settings.epsilon} if takes_epsilon else {}
        optimizer = factory(learning_rate=learning_rate, **(options | as_declared(factory, settings.kwargs)))
    except Exception as error:
        raise InputError(f"optimizer.kwargs: {settings.name} raised {describe_exception(error)}") from None
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise InputError(
            f"optimizer.name: {settings.name} gave a {type(optimizer).__name__}, not a Keras optimizer."
        )
    if optimizer.gradient_accumulation_steps:
        raise InputError("optimizer.kwargs: in place of gradient_accumulation_steps, raise train.batch_size.")
    if not settings.decays_biases:
        optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


def _schedule(settings: OptimizerSettings, total_updates: int) -> LearningRateSchedule:
    first = settings.learning_rate
    last = settings.final_learning_rate
    updates = settings.decay_updates or max(total_updates, 1)
    if settings.schedule == "cosine":
        return CosineDecay(first, updates, alpha=last / first)
    if settings.schedule == "linear":
        return PolynomialDecay(first, updates, last)
    # A constant rate is a schedule too, so that every optimizer has the same variables to save.
    return PolynomialDecay(first, updates, first)


def _optimizer_factory(name: str) -> Callable[..., object]:
    """Returns the class or function that `optimizer.name` stands for."""
    if ":" in name:
        return load_callable(name, "optimizer.name")
    if name in ("rmsprop", "rmsprop_torch"):
        return functools.partial(_CentredRMSprop, epsilon_inside_root=name == "rmsprop")
    if name.lower() == "radam":
        return _RAdam
    known = {
        class_name.lower(): member
        for class_name, member in vars(keras.optimizers).items()
        if isinstance(member, type) and "learning_rate" in inspect.signature(member).parameters
    }
    if name.lower() not in known:
        names = ", ".join(sorted([*known, "radam", "rmsprop_torch"]))
        raise InputError(f"optimizer.name: {name!r} is none of {names}.{suggestion(name.lower(), known)}")
    return known[name.lower()]
