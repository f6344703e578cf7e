"""All that networks and plug-ins need of Keras' private API. `tests/networks/test_private_apis.py` pins each name."""

import contextlib
from collections.abc import Iterable, Iterator

import keras
from keras.src.backend.common import global_state  # its attributes belong to the current thread
from keras.src.random import seed_generator

_CALL_CONTEXT = "current_call_ctx"
_DEFAULT_GENERATOR = "global_seed_generator"


def all_layers(root: keras.layers.Layer) -> list[keras.layers.Layer]:
    """Returns the layer and all those inside it, at any depth."""
    return root._flatten_layers()


def state_weights(layer: keras.layers.Layer) -> list[keras.Variable]:
    """Returns the weights that this very layer created as not trainable, such as BatchNorm's averages."""
    return list(layer._non_trainable_variables)


def seed_generators(layer: keras.layers.Layer) -> list[keras.random.SeedGenerator]:
    """Returns the generators that this very layer holds, also those in lists and dicts."""
    return list(layer._seed_generators)


def is_generator_state(variable: keras.Variable) -> bool:
    """Returns whether the variable is the state of a `SeedGenerator`."""
    return variable.name == "seed_generator_state"


@contextlib.contextmanager
def default_seed_generator(generator: object) -> Iterator[None]:
    """Makes this thread's `keras.random` draws that name no seed take theirs from `generator.next`."""
    previous = global_state.get_global_attribute(_DEFAULT_GENERATOR)
    global_state.set_global_attribute(_DEFAULT_GENERATOR, generator)
    try:
        yield
    finally:
        global_state.set_global_attribute(_DEFAULT_GENERATOR, previous)


@contextlib.contextmanager
def default_seeds_from(source: object) -> Iterator[None]:
    """Makes the initialisers and generators that name no seed draw one with `source.randint`, on every thread."""
    previous = seed_generator.python_random
    seed_generator.python_random = source
    try:
        yield
    finally:
        seed_generator.python_random = previous


def takes_training_flag(layer: keras.layers.Layer) -> bool:
    return layer._call_has_training_arg


def inherited_training_flag() -> bool | None:
    """Returns the `training` that Keras would hand to a layer whose caller passes none."""
    context = global_state.get_global_attribute(_CALL_CONTEXT)
    return None if context is None else context.get_value("training")


def set_inherited_training_flag(training: bool | None) -> None:
    """Sets what `inherited_training_flag` returns. Outside the call of a layer there is nothing to set."""
    context = global_state.get_global_attribute(_CALL_CONTEXT)
    if context is not None:
        context.set_value("training", training)


def clear_losses(root: keras.layers.Layer) -> None:
    """Drops what `add_loss` has collected, in the layer and in all those inside it."""
    root._clear_losses()


@contextlib.contextmanager
def keeping_losses(roots: Iterable[keras.layers.Layer]) -> Iterator[None]:
    """Puts back what `add_loss` had collected in these layers, whoever has called them in the meantime."""
    lists = [layer._losses for root in roots for layer in all_layers(root)]
    copies = [list(losses) for losses in lists]
    yield
    for losses, copy in zip(lists, copies, strict=True):
        losses[:] = copy
