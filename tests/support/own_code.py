"""Networks, losses and an agent as users write them."""

import keras
import tensorflow as tf

from hvd_rl.agents import Agent, Objective

L = keras.layers


def identity(x):
    return L.Flatten()(x)


def dense(x, l2=0.0, activity=0.0):
    return L.Dense(
        8,
        kernel_regularizer=keras.regularizers.L2(l2) if l2 else None,
        activity_regularizer=keras.regularizers.L2(activity) if activity else None,
    )(x)


def one_layer(x, name, **options):
    return getattr(L, name)(**options)(x)


def spectral(x):
    return L.SpectralNormalization(L.Dense(8, kernel_initializer=keras.initializers.RandomNormal(stddev=3)))(
        x
    )


def frozen_then_normalized(x):
    return L.BatchNormalization(momentum=0.5)(L.Dropout(0.5)(x, training=False))


def usual_layers(x):
    x = L.GaussianNoise(0.3)(x)
    x = L.BatchNormalization(momentum=0.5)(dense(x, l2=0.1, activity=0.01))
    return L.Dropout(0.3)(spectral(keras.ops.tanh(x)))


def augmented_image(x):
    x = L.RandomTranslation(0.3, 0.3)(L.Reshape((4, 4, 1))(L.Dense(16)(x)))
    return L.SpatialDropout2D(0.2)(L.BatchNormalization()(L.Conv2D(3, 2)(x)))


def attention(x):
    x = L.Dense(4)(L.Reshape((4, 1))(x))
    return L.MultiHeadAttention(2, 2, dropout=0.3)(x, x)


def recurrent(x, dropout=0.0):
    return L.GRU(4, dropout=dropout)(L.Reshape((4, 1))(x))


class _Bottleneck(L.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator()

    def call(self, x):
        self.add_loss(keras.ops.mean(x**2))
        return x + keras.random.normal(keras.ops.shape(x), seed=self.seeds)


def bottleneck(x):
    return _Bottleneck()(dense(x))


class _RunningCentre(L.Layer):
    def build(self, shape):
        self.centre = self.add_weight(shape=shape[1:], initializer="zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.centre.assign(0.5 * self.centre + 0.5 * keras.ops.mean(x, 0))
        return x - self.centre


def running_centre(x):
    return _RunningCentre()(dense(x))


def gated_centring(x):
    """The branch that mixes samples begins with weights of zero."""
    x = dense(x)
    return x + L.Dense(8, kernel_initializer="zeros")(x - keras.ops.mean(x, axis=0, keepdims=True))


def unseeded(x):
    return L.Lambda(lambda values: values + tf.random.normal(tf.shape(values)), output_shape=(8,))(dense(x))


def with_extra(x):
    return {"features": x, "guess": L.Dense(1)(x)}


def hidden_weights(x):
    scale = tf.Variable(1.0, name="scale")
    return L.Lambda(lambda values: values * scale, output_shape=(4,))(x)


def sum_of_features(networks, batch, key):
    return tf.reduce_sum(networks.online(batch.observation).features, 1)


def no_loss(networks, batch, key):
    return 0 * sum_of_features(networks, batch, key)


def shown_features(networks, batch, key):
    """Their mean and mean square, and those of the target network, become metrics."""
    online, target = networks.online(batch.observation), networks.target(batch.observation)
    metrics = {"mean": online.features, "square": online.features**2, "target_square": target.features**2}
    losses = 0 * online.q[:, 0]
    return losses, losses, {name: tf.reduce_mean(value, 1) for name, value in metrics.items()}


def centred(networks, batch, key, job_wide):
    q = networks.online(batch.observation).q[:, 0]
    return tf.square(q - (networks.batch_mean(q) if job_wide else tf.reduce_mean(q)) - batch.discount)


TEACHER = L.Dense(4)
TEACHER.build((None, 3))


def taught(networks, batch, key, frozen):
    TEACHER.trainable = not frozen
    return tf.reduce_sum(tf.square(TEACHER(networks.online(batch.observation).q)), 1)


ask_teacher = tf.function(lambda q: TEACHER(q))


def taught_through_a_function(networks, batch, key):
    TEACHER.trainable = False
    return tf.reduce_sum(tf.square(ask_teacher(networks.online(batch.observation).q)), 1)


LOOSE_SEEDS = keras.random.SeedGenerator(1)


def noisy_q(networks, batch, key, loose_seeds=False):
    """Draws one number for the whole batch, from Keras' default generator or from one that no layer holds."""
    noise = keras.random.normal((), seed=LOOSE_SEEDS if loose_seeds else None)
    return tf.square(networks.online(batch.observation).q[:, 0] + noise)


class Regression(L.Layer):
    """Of the reward on the observation, through Dropout."""

    def __init__(self, rate=0.0, l2=0.0):
        super().__init__()
        self.dropout = L.Dropout(rate)
        self.line = L.Dense(1, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(l2))

    def call(self, networks, batch, key):
        inputs = self.dropout(batch.observation)
        losses = 0.5 * tf.square(self.line(inputs)[:, 0] - batch.reward)
        return losses, losses, {"dropped": tf.reduce_mean(tf.cast(inputs == 0, tf.float32), 1)}


class NormalizedHead(Agent):
    has_target = True

    def __init__(self, settings, only_head=False):
        super().__init__(settings)
        self.only_head = only_head

    def heads(self, widths, action):
        line = L.Dense(action.count, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(0.5))
        return {"q": keras.Sequential([L.BatchNormalization(momentum=0.5), L.Dropout(0.2), line])}

    def objectives(self, network, optimizer):
        weights = (network.heads["q"] if self.only_head else network).trainable_weights
        return [Objective(self.loss, weights, optimizer)]

    def loss(self, networks, batch, key):
        next_q = networks.target(batch.next_observation).q[:, 0]
        return tf.square(networks.online(batch.observation).q[:, 0] - batch.discount * next_q)


def overflowing(networks, batch, key):
    """Is not finite on a step with a great penalty."""
    return networks.agent_loss(batch, key).losses * tf.where(batch.reward < -100, float("inf"), 1.0)
