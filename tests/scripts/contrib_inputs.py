"""Readers, queues and exports that TensorFlow 2 removed. Each case returns what it observed."""

import glob
import gzip
import hashlib
import importlib.util
import struct
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.examples.tutorials.mnist import input_data


def write_digits(directory):
    random = np.random.RandomState(0)
    for part, count in (("train", 12), ("t10k", 3)):
        for kind, shape, limit in (("images", [count, 4, 5], 256), ("labels", [count], 10)):
            header = struct.pack(f">{len(shape) + 1}I", 0x800 + len(shape), *shape)
            content = header + random.randint(limit, size=shape).astype(np.uint8).tobytes()
            name = f"{part}-{kind}-idx{len(shape)}-ubyte.gz"
            Path(directory, name).write_bytes(gzip.compress(content))


def digest(array):
    return [list(array.shape), array.dtype.name, hashlib.sha1(array.tobytes()).hexdigest()]


def mnist(directory):
    seen = []
    with tempfile.TemporaryDirectory() as source:
        write_digits(source)
        local = {"train_dir": f"{source}/copy", "source_url": f"file://{source}/"}
        tf.set_random_seed(3)
        for options in ({"one_hot": True}, {"seed": 4, "reshape": False}, {"dtype": tf.uint8}):
            train, *others = input_data.read_data_sets(validation_size=2, **local, **options)
            batches = [train.next_batch(size) for size in (5, 5, 4, 7, 25, 1)]
            batches += [others[1].next_batch(2, shuffle=False) for _ in range(2)]
            batches += [(part.images, part.labels) for part in others]
            seen += [digest(array) for batch in batches for array in batch]
            seen += [train.num_examples, train.epochs_completed, np.random.rand()]
        fake = input_data.read_data_sets(fake_data=True, one_hot=True, **local)
        seen.append([digest(np.array(x)) for x in fake.test.next_batch(2, fake_data=True)])
        try:
            input_data.read_data_sets(**local)
        except ValueError:
            seen.append("too few for validation")
    return seen


def buckets(directory):
    found = []
    for size, smaller in ((2, False), ([3, 2, 2], True)):
        with tf.Graph().as_default():
            lengths = tf.data.Dataset.from_tensor_slices([1, 5, 3, 9, 2, 6, 4, 7, 8, 1, 6])
            length = lengths.make_one_shot_iterator().get_next()
            batch = tf.contrib.training.bucket_by_sequence_length(
                length,
                {"row": tf.range(length), "twice": 2 * length},
                size,
                [3, 6],
                dynamic_pad=True,
                allow_smaller_final_batch=smaller,
                keep_input=tf.not_equal(length, 9),
            )
            batches = []
            with tf.train.MonitoredSession() as session:
                while True:
                    batches.append([x.tolist() for x in tf.nest.flatten(session.run(batch))])
            # The buckets' threads race.
            found += [sorted(batches), [x.shape.as_list() for x in tf.nest.flatten(batch)]]
    return found


def staging(directory):
    area = tf.contrib.staging.StagingArea([tf.int32], shapes=[[]])
    with tf.Session() as session:
        session.run(area.put([tf.constant(7)]))
        return int(np.ravel(session.run(area.get()))[0])


def exports(directory):
    from tensorflow.python import pywrap_tensorflow
    from tensorflow.python.framework import graph_util

    rows = tf.placeholder(tf.float32, [None])
    scaled = tf.multiply(rows, tf.Variable(3.0, name="factor"), "scaled")
    with tf.Session() as session, tempfile.TemporaryDirectory() as out:
        session.run(tf.global_variables_initializer())
        frozen = graph_util.convert_variables_to_constants(session, session.graph_def, ["scaled"])
        reader = pywrap_tensorflow.NewCheckpointReader(tf.train.Saver().save(session, f"{out}/c"))
        tf.saved_model.simple_save(session, f"{out}/model", {"x": rows}, {"y": scaled})
        predict = tf.contrib.predictor.from_saved_model(f"{out}/model")
        writer = pywrap_tensorflow.EventsWriter(f"{out}/log".encode())
        writer.WriteEvent(tf.Event(step=5))
        writer.Close()
        return [
            sorted(node.op for node in frozen.node),
            float(reader.get_tensor("factor")),
            predict({"x": [2.0]})["y"].tolist(),
            [event.step for event in tf.train.summary_iterator(*glob.glob(f"{out}/log*"))],
        ]


def projector(directory):
    from tensorflow.contrib.tensorboard.plugins import projector

    config = projector.ProjectorConfig()
    config.embeddings.add(tensor_name="table", metadata_path="words.tsv")
    with tempfile.TemporaryDirectory() as logs, tf.summary.FileWriter(logs) as writer:
        projector.visualize_embeddings(writer, config)
        return Path(logs, "projector_config.pbtxt").read_text()


def modes(directory):
    keys = tf.contrib.learn.ModeKeys
    return [keys.TRAIN, keys.EVAL, keys.INFER]


def mirrored(directory):
    strategy = tf.contrib.distribute.MirroredStrategy(num_gpus=0)
    pair = tf.contrib.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
    batches = pair.make_dataset_iterator(tf.data.Dataset.range(8).batch(2))
    parts = pair.experimental_local_results(batches.get_next())
    config = tf.ConfigProto(device_count={"CPU": 2})
    with tf.Session(config=config) as session:
        session.run(batches.initialize())
        return [strategy.num_replicas_in_sync, [part.tolist() for part in session.run(parts)]]


CASES = [mnist, buckets, staging, exports, modes, mirrored]
if importlib.util.find_spec("tensorboard"):
    CASES.append(projector)
