"""Refuses trainable weights that the user's loss depends on, and that nothing would train or save."""

from collections.abc import Callable, Iterable, Sequence

import keras
import tensorflow as tf

from hvd_rl.config.agent_settings import AgentSettings
from hvd_rl.errors import InputError
from hvd_rl.plugins import user_code_keys
from hvd_rl.plugins.variable_reads import ReadRecorder


class LooseWeightCheck:
    """Tells loose weights from frozen ones, such as a teacher's, which are fine.

    A gradient tape sees only TensorFlow's variables, and freezing a built Keras layer leaves those trainable. So when
    a loss depends on one that the learner does not know, it is called once more, to see the Keras variables it reads.
    """

    def __init__(self, settings: AgentSettings, learner_weights: Iterable[keras.Variable]) -> None:
        self._settings = settings
        # By `id`. Holding a variable keeps its id from passing to another.
        self._accepted: dict[int, tf.Variable] = {
            id(weight.value): weight.value for weight in learner_weights
        }

    def unknown(self, variables: Iterable[tf.Variable]) -> list[tf.Variable]:
        """Returns those that are neither the learner's, nor already known to be frozen."""
        return [variable for variable in variables if id(variable) not in self._accepted]

    def require_frozen(self, variables: Sequence[tf.Variable], call_loss: Callable[[], None]) -> None:
        """Raises InputError unless each of the variables belongs to a frozen Keras weight that `call_loss` reads."""
        if not variables:
            return
        for weight in _keras_variables_read(call_loss):
            if not weight.trainable:
                self._accepted[id(weight.value)] = weight.value
        loose = self.unknown(variables)
        if loose:
            raise InputError(
                f"{user_code_keys(self._settings)} uses trainable weights that nothing would train or save, such as "
                f"{loose[0].name.removesuffix(':0')}. Freeze them with trainable=False; or, {self._cures()}."
            )

    def _cures(self) -> str:
        cures = []
        if ":" in self._settings.network:
            cures.append(
                "in a network, make them with a layer's add_weight, not in a Lambda or as a tf.Variable"
            )
        if self._settings.loss:
            cures.append("for a loss, name a subclass of keras.layers.Layer that makes them in __init__")
        if self._settings.is_plug_in:
            cures.append("for an agent, return their layers from `heads`")
        return "; ".join(cures)


def _keras_variables_read(function: Callable[[], None]) -> list[keras.Variable]:
    """Returns the Keras variables that the function reads. It changes none, and adds nothing to the current graph."""
    # A `tf.function` of the user's that has been traced before would not run its Python again.
    ran_eagerly = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        with ReadRecorder() as recorder:
            if tf.executing_eagerly():
                function()
            else:
                tf.function(function, autograph=False).get_concrete_function()  # traced, and never run
    finally:
        tf.config.run_functions_eagerly(ran_eagerly)
    return recorder.variables_read
