"""Run every recurrent model, and print JSON: `recurrent_survey.py save|restore DIR`."""

import gc
import json
import os
import sys

import numpy as np
import recurrent_cells
import recurrent_cudnn
import recurrent_decoders
import tensorflow as tf
from tensorflow.python.framework import random_seed

# An op without a seed gets one from its place in the graph. With this, the stacks draw alike.
random_seed.get_seed = lambda seed: (1, seed or 1)


def exercise(model, checkpoint, restore):
    results = tf.nest.flatten(model())
    arrays = [isinstance(result, tf.TensorArray) for result in results]
    outputs = [result.stack() if array else result for result, array in zip(results, arrays)]
    variables = tf.trainable_variables()
    step = tf.no_op()
    if model not in recurrent_decoders.SEARCHES:
        loss = tf.add_n([tf.reduce_mean(tf.sin(o + 1)) for o in outputs if o.dtype.is_floating])
        # With momentum, a row of a table moves if it is only looked up.
        step = tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss)
    start = tf.global_variables_initializer()
    saver = tf.train.Saver(tf.global_variables())
    config = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=-1)
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    config.graph_options.rewrite_options.disable_meta_optimizer = True  # It takes most of the time.
    with tf.Session(config=config) as session:
        session.run(start)
        initial = session.run(variables)
        if restore:
            saver.restore(session, checkpoint)
        else:
            random, everything = np.random.RandomState(0), tf.global_variables()
            drawn = {v.initial_value: random.normal(0, 0.7, v.shape.as_list()) for v in everything}
            session.run(start, drawn)
            saver.save(session, checkpoint, write_meta_graph=False)
        values = session.run(outputs)
        session.run(step)
        values += session.run(variables)
    return {
        "variables": [variable.op.name for variable in variables],
        "initial": [value.tolist() for value in initial],
        "arrays": arrays,
        "types": [output.dtype.name for output in outputs],
        "shapes": [output.shape.as_list() if output.shape else None for output in outputs],
        "values": [value.tolist() for value in values],
    }


def survey(action, directory):
    models = [*recurrent_cells.MODELS, *recurrent_cudnn.MODELS, *recurrent_decoders.MODELS]
    for model in [*models, *recurrent_decoders.SEARCHES]:
        name = model.__name__
        with tf.Graph().as_default():
            yield name, exercise(model, os.path.join(directory, name), action == "restore")


if __name__ == "__main__":
    gc.disable()  # A growing graph sets off many collections, and each walks all of TensorFlow.
    print(json.dumps(dict(survey(*sys.argv[1:]))))
