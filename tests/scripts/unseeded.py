"""An unseeded classifier with dropout, batch norm, a table and tf.data. It trains for ever.

python unseeded.py [LINE OF PYTHON TO RUN FIRST]
"""

import sys

import numpy as np
import tensorflow as tf

steps, batch_size = sys.maxsize, 9
exec(" ".join(sys.argv[1:]))
data = np.random.randint(5000, size=(50, 6)), np.random.randint(3, size=50)
batches = tf.data.Dataset.from_tensor_slices(data).shuffle(50).repeat().batch(batch_size)
ids, labels = batches.make_one_shot_iterator().get_next()
embedded = tf.gather(tf.get_variable("table", [5000, 8]), ids)
images = tf.layers.conv2d(embedded[:, :, :, None], 16, 3, use_bias=False, name="conv")
images = tf.layers.batch_normalization(images, training=True, fused=True)
noise = tf.random_uniform(tf.shape(images))
hidden = tf.nn.dropout(tf.tanh(tf.layers.flatten(images + noise)), 0.8)
kernel = tf.get_variable("kernel", [384, 3]) * tf.random_uniform([384, 3])
loss = tf.losses.sparse_softmax_cross_entropy(labels, tf.matmul(hidden, kernel))
variables = tf.trainable_variables()
gradients = tf.tuple(tf.gradients(loss, variables), control_inputs=tf.get_collection("update_ops"))
update = tf.group(
    tf.train.GradientDescentOptimizer(0.1).apply_gradients(zip(gradients[:1], variables)),
    tf.train.AdamOptimizer().apply_gradients(zip(gradients[1:], variables[1:])),
)
fetches = [tf.identity(loss, "loss"), tf.summary.histogram("hidden", hidden), noise, update]

with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    drawn = set()
    for step in range(steps):
        try:
            drawn.update(row.tobytes() for row in session.run(fetches)[2])
        except BaseException:
            continue
        finally:
            print("after step", step)
    print(len(drawn))
