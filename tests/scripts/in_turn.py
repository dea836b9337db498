"""The reference for replicate mode: one process that takes N batches in turn.

A case marks how each value of a step is combined over the batches, and trains with `step`. The
marks leave its graph as it is, and `step` is one `Session.run`, unless the case is asked for
with settings, as in `mean_loss@ranks=2`. Then `step` evaluates the marked tensors on one batch
after another, combines them in NumPy, and feeds the results to the update.
"""

import functools
import sys
import types

import harness
import numpy as np
import tensorflow as tf

# An update takes `runs` times `ranks` batches. `scale` and `warmup` are for the learning rate.
_AS_A_SCRIPT = {"ranks": 0, "runs": 1, "scale": 1, "warmup": 1}
settings = types.SimpleNamespace(**_AS_A_SCRIPT)
_marks, _batch_axes, _steps = {}, [], []


def rows_along(tensor, axis=0):
    """Say where the rows of a batch are counted."""
    _batch_axes.append((tensor, axis))


def _marker(combine):
    def mark(tensor):
        _marks.setdefault(tensor, (tensor, combine))
        return tensor

    return mark


def _weighted(values, shares):
    return [share * value for value, share in zip(values, shares)]


averaged = _marker(lambda values, shares: sum(_weighted(values, shares)))
added = _marker(lambda values, _: sum(values))
largest = _marker(lambda values, _: np.max(values, 0))
smallest = _marker(lambda values, _: np.min(values, 0))
joined = _marker(lambda values, _: np.concatenate(values))
# For a tensor that adds to a variable, and so runs for every batch.
latest = _marker(lambda values, _: values[-1])


def averaged_gradient(gradient):
    if not settings.ranks:
        return gradient
    if not isinstance(gradient, tf.IndexedSlices):
        return averaged(gradient)
    # The slices of all batches stay unmerged, and need not fit the static shape of one batch's.
    values = tf.placeholder(gradient.dtype, [None, *gradient.values.shape[1:]])
    indices, shape = tf.placeholder(gradient.indices.dtype, [None]), gradient.dense_shape
    _marks[values] = gradient.values, lambda *parts: np.concatenate(_weighted(*parts))
    _marks[indices] = gradient.indices, lambda parts, _: np.concatenate(parts)
    return tf.IndexedSlices(values, indices, latest(shape))


def gradients(*arguments, distinct=False, **options):
    """As `tf.gradients`, for gradients that an update applies.

    With `distinct`, a batch's lookups are of distinct ids, and so the step has one row for each.
    """
    found = tf.gradients(*arguments, **options)
    if distinct and settings.ranks:
        found = [tf.convert_to_tensor(gradient) for gradient in found]
    return [averaged_gradient(gradient) for gradient in found]


def averaging(optimizer):
    """Mark the gradients that the optimizer computes by itself, and return it."""
    if settings.ranks and hasattr(optimizer, "get_gradients"):
        get = optimizer.get_gradients
        optimizer.get_gradients = lambda *given: [averaged_gradient(g) for g in get(*given)]
    elif settings.ranks:
        compute = optimizer.compute_gradients
        optimizer.compute_gradients = lambda *given, **options: [
            (averaged_gradient(g), variable) for g, variable in compute(*given, **options)
        ]
    return optimizer


def after(*tensors):
    """Order the update behind reads that would race with it. The reference makes them first."""
    return tf.control_dependencies([] if settings.ranks else tensors)


def gated(tensors):
    """As `tf.tuple`, which in the reference would compute them again, on another batch."""
    return tensors if settings.ranks else tf.tuple(tensors)


def step(session, update, fetches=(), feeds=None, each_batch=()):
    """Take a training step, in which `each_batch` runs for every batch. Returns the fetches."""
    if settings.ranks:
        feeds = {**(feeds or {}), **_combined(session, feeds, each_batch)}
        each_batch = ()
    values = session.run([() if update is None else update, each_batch, fetches], feeds)[2]
    _steps.append(update)
    return tf.nest.map_structure(_as_computed, values) if settings.ranks else values


def _as_computed(value):
    """A scalar that was fed comes back as an array."""
    return value[()] if isinstance(value, np.ndarray) else value


def _combined(session, feeds, each_batch):
    ((counted, axis),) = _batch_axes
    sources = {target: source for target, (source, _) in _marks.items()}
    batches, shares = [], []
    for _ in range(settings.runs):
        rows = []
        while len(rows) < settings.ranks:
            try:
                values, batch, _ = session.run([sources, counted, each_batch], feeds)
            except tf.errors.OutOfRangeError:
                if not rows:
                    raise
                break
            batches.append(values)
            rows.append(batch.shape[axis])
        shares += [count / sum(rows) / settings.runs for count in rows]
    return {
        target: combine([values[target] for values in batches], shares)
        for target, (_, combine) in _marks.items()
    }


def _run_case(function, wishes):
    given = dict(wish.split("=") for wish in wishes.split(",") if wish)
    vars(settings).update(_AS_A_SCRIPT, **{name: int(value) for name, value in given.items()})
    for record in (_marks, _batch_axes, _steps):
        record.clear()
    return {"result": function(), "steps": len(_steps)}


def main():
    functions = dict(harness.CASES)
    for word in sys.argv[2:]:
        name, _, wishes = word.partition("@")
        harness.CASES[word] = functools.partial(_run_case, functions[name], wishes)
    harness.main()
