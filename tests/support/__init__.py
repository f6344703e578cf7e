from hvd_rl.cluster.tensorflow_import import skip_keras_extras

skip_keras_extras()  # the programs that import this start many ranks
