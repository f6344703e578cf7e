import random
import threading

import keras

from hvd_rl.networks.seeding import seeded


def test_initialisers_get_the_seeds_numbers_whatever_another_thread_draws():
    def disturb():
        random.seed(99)
        keras.initializers.GlorotUniform()

    with seeded(7):
        first = keras.initializers.GlorotUniform()
        thread = threading.Thread(target=disturb)
        thread.start()
        thread.join()
        second = keras.initializers.GlorotUniform()
    expected = random.Random(7)
    assert [first.seed, second.seed] == [expected.randint(1, 10**9), expected.randint(1, 10**9)]


def test_the_global_generator_is_seeded_inside_and_goes_on_as_before_outside():
    state = random.getstate()
    with seeded(7):
        assert random.random() == random.Random(7).random()
    assert random.getstate() == state
