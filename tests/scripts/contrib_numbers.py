"""Optimizers and ops of tf.contrib. Each case returns named arrays, to compare with 1.15's."""

import functools
import tempfile

import numpy as np
import tensorflow as tf
from contrib_models import numbers
from tensorflow.contrib import graph_editor as ge
from tensorflow.contrib import image, opt
from tensorflow.contrib.framework.python.ops import audio_ops
from tensorflow.contrib.image.python.ops import distort_image_ops

OPTIMIZERS = {
    "lazy_adam": lambda: opt.LazyAdamOptimizer(0.1),
    "nadam": lambda: opt.NadamOptimizer(0.1),
    "adamax": lambda: opt.AdaMaxOptimizer(0.1),
    "adamw": lambda: opt.AdamWOptimizer(0.05, 0.1),
    "momentumw": lambda: opt.MomentumWOptimizer(0.05, 0.1, 0.9, use_nesterov=True),
    "extended": lambda: opt.extend_with_decoupled_weight_decay(tf.train.AdagradOptimizer)(
        0.05, learning_rate=0.1
    ),
    "lars": lambda: opt.LARSOptimizer(0.5, weight_decay=0.1, eeta=0.1, skip_list=["bias"]),
    "averaged": lambda: opt.MovingAverageOptimizer(tf.train.GradientDescentOptimizer(0.1), 0.5),
}


def session_with_variables():
    config = tf.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True  # It takes most of the time.
    session = tf.Session(config=config)
    session.run(tf.global_variables_initializer())
    return session


def evaluate(named):
    with session_with_variables() as session:
        return session.run(named)


def model(use_resource=False):
    """A table, of which each step reads other rows and one of them twice, and a dense layer."""
    make = functools.partial(tf.get_variable, use_resource=use_resource)
    table, weights = make("table", initializer=numbers(6, 3)), make("w", initializer=numbers(3, 2))
    rows = tf.placeholder_with_default([0, 2, 2], [None])
    scores = tf.matmul(tf.gather(table, rows), weights) + make("bias", initializer=numbers(2))
    return rows, tf.reduce_mean(tf.square(scores - 1))


def train(step, rows):
    with session_with_variables() as session:
        for chosen in ([0, 2, 2], [1, 2, 5], [0, 3, 3]):
            session.run(step, {rows: chosen})
        return session.run({variable.op.name: variable for variable in tf.global_variables()})


def after(gradients):
    """Left to itself, weight decay races with the ops that read the variable, on every stack."""
    return tf.control_dependencies([gradient for gradient, _ in gradients])


def optimized(make, use_resource):
    rows, loss = model(use_resource)
    optimizer = make()
    gradients = optimizer.compute_gradients(loss)
    with after(gradients):
        step = optimizer.apply_gradients(gradients, tf.train.create_global_step())
    return train(step, rows)


def decay_of_some():
    rows, loss = model(use_resource=True)
    optimizer, table = OPTIMIZERS["adamw"](), tf.trainable_variables()[:1]
    gradients = optimizer.compute_gradients(loss)
    linear = tf.add_n([tf.reduce_sum(variable) for variable in tf.trainable_variables()])
    with after(gradients):
        steps = [optimizer.apply_gradients(gradients, decay_var_list=table)]
    steps.append(optimizer.minimize(linear, decay_var_list=table))  # This one forgets the list.
    return {f"{n}/{k}": v for n, step in enumerate(steps) for k, v in train(step, rows).items()}


def swapped_averages():
    parts = tf.get_variable(
        "parts", [4], initializer=tf.ones_initializer(), partitioner=tf.fixed_size_partitioner(2)
    )
    optimizer = OPTIMIZERS["averaged"]()
    step = optimizer.minimize(model()[1] + tf.reduce_sum(tf.square(parts)))
    saver = optimizer.swapping_saver()
    with session_with_variables() as session, tempfile.TemporaryDirectory() as directory:
        session.run(step)
        reader = tf.train.load_checkpoint(saver.save(session, f"{directory}/model"))
        return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def minimized_by_scipy():
    point, shift = tf.Variable([[3.0, 4.0]], dtype=tf.float64), tf.Variable(np.float64(2))
    unused, target = tf.Variable(np.ones(2)), tf.placeholder(tf.float64, [])
    loss = tf.reduce_sum(tf.square(point - target)) + tf.square(shift)
    sums = {"equalities": [point[0, 0] - 2], "inequalities": [shift - 1], "method": "SLSQP"}
    results, seen = {}, []
    for name, how in [("bounded", {"var_to_bounds": {point: ([0, 2], 9)}}), ("tied", sums)]:
        optimizer = opt.ScipyOptimizerInterface(loss, **how)
        with session_with_variables() as session:
            optimizer.minimize(session, {target: 1}, [loss], loss_callback=seen.append)
            results[name] = np.hstack([np.ravel(x) for x in session.run([point, shift, unused])])
    return {**results, "first_loss": seen[0]}


def recomputed_gradient():
    """The steps of gradient checkpointing, with one checkpoint."""
    weights = tf.Variable(numbers(3, 3), name="w")
    with tf.name_scope("block"):
        kept = tf.tanh(tf.matmul(numbers(4, 3), weights))
        loss = tf.reduce_sum(tf.sin(tf.matmul(kept, weights)))
    forward = ge.get_forward_walk_ops([weights.op], within_ops=ge.get_backward_walk_ops(loss.op))
    chosen = [
        forward,
        ge.get_forward_walk_ops(kept.op, inclusive=False),
        ge.get_forward_walk_ops([weights.value()], stop_at_ts=[kept]),
        ge.filter_ts(forward, True),
        ge.filter_ts_from_regex(forward, "MatMul"),
        ge.select_ops("block/.*", graph=loss.graph),
    ]
    late = [op for op in ge.get_backward_walk_ops(loss.op, stop_at_ts=[kept]) if op in chosen[1]]
    cut = tf.stop_gradient(kept)
    tf.add_to_collection(tf.GraphKeys.LOSSES, loss)
    view, info = ge.copy_with_input_replacements(ge.sgv(late), {})
    for source, copy in info._transformed_ops.items():
        copy._set_device(source.node_def.device)
    changed = ge.reroute_ts([cut], [kept], can_modify=info._transformed_ops.values())
    ge.add_control_inputs(info.transformed(loss.op), [loss.op])
    direct, at_cut = tf.gradients(info._transformed_ops[loss.op]._outputs[0], [weights, cut])
    gradient = direct + tf.gradients(kept, weights, at_cut)[0]
    chosen += [
        view.ops,
        view.outputs,
        tf.losses.get_losses(),
        info.transformed(loss).op.control_inputs,
    ]
    names = {
        " ".join([str(n), *sorted(x.name for x in found)]): 0 for n, found in enumerate(chosen)
    }
    values = evaluate({"gradient": gradient, "plain": tf.gradients(loss, weights)[0]})
    return {**values, **names, "changed": changed}


def replaced():
    start, factor = numbers(3), tf.constant(2.0)
    loop = tf.while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, tf.sin(x) * factor), (0, start))
    targets = {"loop": loop[1], "sum": start + factor, "same": start * 3}
    return evaluate(ge.graph_replace(targets, {factor: tf.constant(0.5)}))


def images():
    batch, angles = numbers(2, 5, 7, 3), [0.3, -2.0]
    turns = image.angles_to_projective_transforms(angles, 5.0, 7.0)
    both = image.compose_transforms(
        turns, image.translations_to_projective_transforms([[1, 2]] * 2)
    )
    smooth = image.transform(batch, both, "bilinear", output_shape=[4, 6])
    return evaluate(
        {
            "smooth": smooth,
            "gradient": tf.gradients(tf.sin(smooth), batch)[0],
            "batch": image.rotate(batch, angles),
            "shape": tf.constant(image.rotate(batch, angles).shape.as_list()),
            "one": image.rotate(batch[0], 0.3, "BILINEAR"),
            "grey": image.translate(batch[0, :, :, 0], [1.2, -2]),
            "colour": distort_image_ops.adjust_hsv_in_yiq(batch, 0.4, 0.7, 1.2),
            "fixed": distort_image_ops.random_hsv_in_yiq(batch, 0, 0.5, 0.5, 2, 2),
        }
    )


def sounds():
    wave = audio_ops.decode_wav(audio_ops.encode_wav(tf.sin(numbers(800, 1)), 16000))
    spectrogram = audio_ops.audio_spectrogram(wave.audio, 256, 128, magnitude_squared=True)
    return evaluate({"mfcc": audio_ops.mfcc(spectrogram, wave.sample_rate)})


def gaussians():
    kind, loc = tf.contrib.distributions.MultivariateNormalDiag, numbers(4, 3)
    named = {}
    for index, (centre, *scale) in enumerate(
        [(loc,), (loc, numbers(3)), (None, numbers(4, 3) * 2, 4.0), (loc, None, numbers(4))]
    ):
        gaussian = kind(centre, *scale)
        for method in ("mean", "mode", "stddev", "variance", "covariance", "entropy"):
            named[f"{index}/{method}"] = getattr(gaussian, method)()
        named[f"{index}/log_prob"] = gaussian.log_prob(numbers(4, 3) + 1)
        named[f"{index}/divergence"] = gaussian.kl_divergence(kind(numbers(3), [1.0, 2, 3]))
        named[f"{index}/shape"] = tf.constant(gaussian.sample(5).shape.as_list())
    mean, variance = tf.nn.moments(kind([5.0, -5.0], [1.0, 3.0]).sample(20000, seed=1), [0])
    return evaluate({**named, "moments": tf.round([mean, tf.sqrt(variance)])})


def keras_initializers():
    names = ["glorot_normal", "glorot_uniform", "he_normal", "he_uniform", "lecun_normal"]
    draws = {name: getattr(tf.contrib.keras.initializers, name)(1)([4, 50000]) for name in names}
    ratios = {name: tf.sqrt(tf.reduce_mean(tf.square(draw))) for name, draw in draws.items()}
    return evaluate({name: tf.round(tf.log(ratio) * 4) for name, ratio in ratios.items()})


CASES = {
    f"{name}_{kind}": functools.partial(optimized, make, kind == "resource")
    for name, make in OPTIMIZERS.items()
    for kind in ("reference", "resource")
}
for case in (decay_of_some, swapped_averages, minimized_by_scipy, recomputed_gradient, replaced):
    CASES[case.__name__] = case
for case in (images, sounds, gaussians, keras_initializers):
    CASES[case.__name__] = case


def survey():
    results = {}
    for name, case in CASES.items():
        with tf.Graph().as_default():
            results[name] = {key: np.asarray(value).tolist() for key, value in case().items()}
    return results
