"""What XLA compiles can be freed, and compiling behind a call changes no result."""

import gc
import threading
import weakref
from pathlib import Path

import keras
import pytest
import tensorflow as tf

from hvd_rl.networks.compiling import compiled
from hvd_rl.networks.recurrent.cells import CELLS
from hvd_rl.networks.xla_cache import free_compiled_programs, operations_of, with_own_gradient


def code_mappings():
    """Counts the executable mappings that no file backs, which is where XLA puts its programs."""
    rows = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    return sum(row[1] == "r-xp" and len(row) == 5 for row in rows)


def test_freeing_unmaps_the_programs_and_one_in_use_is_compiled_again():
    free_compiled_programs()
    before = code_mappings()
    triple = compiled(lambda value: 3 * value, xla=True)
    assert triple(tf.constant(2.0)) == 6
    assert code_mappings() > before
    free_compiled_programs()
    assert code_mappings() == before
    assert triple(tf.constant(4.0)) == 12


def test_nothing_is_freed_while_another_thread_is_inside_tensorflow():
    inside, may_leave = threading.Event(), threading.Event()

    def linger():
        inside.set()
        may_leave.wait()

    compiled(lambda value: 5 * value, xla=True)(tf.constant(2.0))
    before = code_mappings()
    thread = threading.Thread(target=tf.function(linger, autograph=False))
    thread.start()
    inside.wait()
    free_compiled_programs()
    after = code_mappings()
    may_leave.set()
    thread.join()
    assert after == before


def test_compiled_steps_inside_a_graph_read_and_write_variables_in_order():
    total = tf.Variable(1.0)

    def add(amounts):
        total.assign_add(amounts["first"] + amounts["second"])

    read = compiled(lambda: {"total": total * 1, "nothing": None}, xla=True)

    def program(amount):
        before = read()
        compiled(add, xla=True)({"first": amount, "second": 10})
        return before, read()

    before, after = compiled(program, xla=False)(tf.constant(2.0))
    assert (before["total"], after["total"], after["nothing"]) == (1, 13, None)
    assert [id(variable) for variable in read.get_concrete_function().variables] == [id(total)]


def test_an_own_gradient_is_found_from_outside_its_graph():
    @tf.function(autograph=False)
    def double(value):
        return with_own_gradient(lambda part: (2 * part, lambda gradient: 7 * gradient), value)

    value = tf.constant(1.0)
    double.get_concrete_function(value)
    gc.collect()
    with tf.GradientTape() as tape:
        tape.watch(value)
        doubled = double(value)
    assert (doubled, tape.gradient(doubled, value)) == (2, 7)


def test_a_recurrent_graph_is_freed_with_its_function():
    cell = CELLS["gru"](1, 2)

    def unroll():
        flags = tf.ones([3, 1, 1])
        return cell.unroll(tf.ones([3, 1, 6]), flags, flags, tf.ones([1, 2]), burn_in=0)

    graph = weakref.ref(tf.function(unroll, autograph=False).get_concrete_function().graph)
    gc.collect()
    assert graph() is None


@pytest.mark.parametrize("xla", [False, True])
def test_graphs_compare_by_what_they_compute(xla):
    def scaling_by(factor):
        function = compiled(lambda value: factor * value, xla=xla)
        return operations_of(function.get_concrete_function(tf.constant(1.0)).graph)

    assert scaling_by(2) == scaling_by(2)
    assert scaling_by(2) != scaling_by(3)


def test_an_argument_may_reach_an_optimizer_untouched_beside_a_computed_gradient():
    weights = [keras.Variable([1.0]), keras.Variable([1.0])]
    optimizer = keras.optimizers.SGD(0.5)
    optimizer.build(weights)

    def step(gradient):
        optimizer.apply([gradient, 2 * gradient], weights)
        return gradient

    compiled(step, xla=True)(tf.constant([1.0]))
    assert [weight.numpy().item() for weight in weights] == [0.5, 0.0]
