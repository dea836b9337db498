"""Programs for Keras 2.2.4. With SAVED=DIR, one of them reads the files of an earlier run."""

import csv
import os
import pickle
import shutil

import harness
import keras
import keras.backend as K
import numpy as np
import tensorflow as tf
from harness import case, normal, random
from keras import callbacks, layers, optimizers
from keras.backend.tensorflow_backend import set_session
from keras.engine.topology import Layer
from keras.layers.core import Dense
from keras.layers.normalization import BatchNormalization
from keras.preprocessing.image import ImageDataGenerator
from keras.preprocessing.sequence import pad_sequences
from keras.preprocessing.text import Tokenizer
from keras.utils.np_utils import to_categorical

ROWS, BATCH = 60, 12


def count_first(count, increment):
    count._snapshot = tf.assign_add(count, increment)
    return count._snapshot


if tf.__version__.startswith("1."):
    # As Keras writes them, updates race with reads, and two plain runs differ.
    K.gradients = lambda loss, variables: tf.gradients(loss, variables, gate_gradients=True)
    K.update_add = count_first


def stacked(*parts, optimizer="sgd"):
    """A classifier. Keras takes the seeds of its random ops from NumPy."""
    set_session(tf.Session())
    np.random.seed(0)
    model = keras.Sequential([*parts, Dense(3, activation="softmax")])
    model.compile(optimizer, "categorical_crossentropy", ["accuracy"])
    return model


def small(optimizer="sgd"):
    return stacked(Dense(8, activation="tanh", input_shape=(5,)), optimizer=optimizer)


def labels():
    return to_categorical(random.randint(3, size=ROWS), 3)


def logs(history):
    """Their types follow NumPy's version."""
    return {name: [*map(float, values)] for name, values in history.history.items()}


def fitted(model, x=None, epochs=2, **options):
    x = normal(ROWS, *model.input_shape[1:]) if x is None else x
    history = model.fit(x, labels(), BATCH, epochs, verbose=0, **options)
    return logs(history), model.get_weights(), model.predict(x)


class Batches(keras.utils.Sequence):
    def __init__(self, *shape):
        self.x, self.y = normal(ROWS, *shape), labels()

    def __len__(self):
        return ROWS // BATCH

    def __getitem__(self, number):
        rows = slice(number * BATCH, (number + 1) * BATCH)
        return self.x[rows], self.y[rows]


class Gain(Layer):
    def build(self, input_shape):
        self.gain = self.add_weight("gain", input_shape[1:], initializer="uniform")
        super().build(input_shape)

    def call(self, x):
        return x * tf.log(2 + K.exp(self.gain))


class Damped(optimizers.Optimizer):
    def get_updates(self, loss, params):
        pairs = zip(params, self.get_gradients(loss, params))
        return [K.update_sub(weight, 0.1 * K.tanh(gradient)) for weight, gradient in pairs]


def with_optimizers(*makers):
    return [fitted(small(make() if callable(make) else make)) for make in makers]


@case
def default_optimizers():
    return with_optimizers("adagrad", "adamax", "nadam")


@case
def decay_and_clipping():
    return with_optimizers(
        lambda: optimizers.SGD(0.1, momentum=0.9, decay=0.2, nesterov=True),
        lambda: optimizers.Adam(lr=0.01, decay=0.1, amsgrad=True, clipnorm=0.1),
    )


@case
def foreign_optimizers():
    return with_optimizers(Damped, lambda: tf.train.MomentumOptimizer(0.1, 0.9))


@case
def worker_processes():
    model = stacked(layers.Conv2D(4, 3, activation="tanh", input_shape=(6, 6, 2)), layers.Flatten())
    history = model.fit_generator(
        Batches(6, 6, 2),
        epochs=2,
        validation_data=Batches(6, 6, 2),
        shuffle=False,
        verbose=0,
        workers=2,
        use_multiprocessing=True,
    )
    assert sorted(logs(history)) == ["acc", "loss", "val_acc", "val_loss"]
    return logs(history), model.get_weights()


@case
def augmented_images():
    model = stacked(
        layers.Conv2D(4, 3, use_bias=False, input_shape=(6, 6, 3)),
        BatchNormalization(),
        layers.Activation("tanh"),
        layers.GlobalAveragePooling2D(),
        layers.Dropout(0.3),
    )
    images = ImageDataGenerator(rotation_range=20, horizontal_flip=True)
    batches = images.flow(normal(ROWS, 6, 6, 3), labels(), BATCH)
    assert not isinstance(batches, keras.utils.Sequence)
    model.fit_generator(batches, len(batches), verbose=0, workers=0)
    return model.get_weights()


@case
def recurrent_text():
    texts = [" ".join(random.choice([*"abcdefg"], random.randint(2, 6))) for _ in range(ROWS)]
    words = Tokenizer()
    words.fit_on_texts(texts)
    # The signs of an orthogonal matrix depend on NumPy's LAPACK.
    lstm = layers.LSTM(5, recurrent_initializer="glorot_uniform")
    model = stacked(layers.Embedding(8, 4, mask_zero=True), lstm, optimizer="rmsprop")
    return fitted(model, pad_sequences(words.texts_to_sequences(texts)))


@case
def custom_layer_and_callbacks():
    model = stacked(Dense(8, kernel_regularizer="l2", input_shape=(5,)), Gain())
    stages = [
        callbacks.ModelCheckpoint("best.h5", "val_acc", save_best_only=True),
        callbacks.ReduceLROnPlateau("val_loss", patience=1, min_delta=1),
        callbacks.EarlyStopping("val_loss", min_delta=1, patience=2),
        callbacks.CSVLogger("log.csv"),
        callbacks.TensorBoard("events"),
    ]
    result = fitted(model, epochs=5, validation_split=0.2, callbacks=stages)
    with open("log.csv") as file:
        rows = [{key: float(value) for key, value in row.items()} for row in csv.DictReader(file)]
    assert os.listdir("events")
    best = keras.models.load_model("best.h5", {"Gain": Gain})
    return result, rows, best.get_weights()


@case
def files():
    """What one stack has saved, another goes on with, optimizer and all."""
    model = small("adadelta")
    fitted(model)
    model.save("model.h5")
    model.save_weights("weights.h5")
    with open("model.pickle", "wb") as file:
        pickle.dump(model, file)
    saved = os.environ.get("SAVED")
    for name in ("model.h5", "weights.h5", "model.pickle") if saved else ():
        shutil.copy(os.path.join(saved, name), f"their_{name}")
    prefix = "their_" if saved else ""
    with open(f"{prefix}model.pickle", "rb") as file:
        unpickled = pickle.load(file)
    rebuilt = keras.models.model_from_json(model.to_json())
    rebuilt.load_weights(f"{prefix}weights.h5")
    loaded = keras.models.load_model(f"{prefix}model.h5")
    return fitted(loaded), rebuilt.get_weights(), unpickled.get_weights()


@case
def wired_input():
    """For replicas. Each batch has the same rows, so two of them average to what one gives."""
    # Each rank is as if on a host of its own.
    os.mkdir(f"host{harness.rank()}")
    os.chdir(f"host{harness.rank()}")
    rows = tf.data.Dataset.from_tensor_slices((normal(BATCH, 5), labels()[:BATCH]))
    x, y = rows.shuffle(BATCH, seed=1).repeat().batch(BATCH).make_one_shot_iterator().get_next()
    set_session(tf.Session())
    source = keras.Input(tensor=x)
    model = keras.Model(source, Dense(3, activation="softmax")(Dense(8)(source)))
    model.set_weights([normal(*weight.shape) for weight in model.get_weights()])
    model.compile("adadelta", "categorical_crossentropy", ["accuracy"], target_tensors=[y])
    stages = [callbacks.ModelCheckpoint("epoch{epoch}.h5"), callbacks.CSVLogger("wired.csv")]
    history = model.fit(epochs=2, steps_per_epoch=3, verbose=0, callbacks=stages)
    model.save_weights("wired.h5")
    model.load_weights("epoch1.h5")
    loaded = keras.models.load_model("epoch2.h5", compile=False)
    os.chdir("..")
    return logs(history), model.get_weights(), loaded.get_weights()


if __name__ == "__main__":
    harness.main()
