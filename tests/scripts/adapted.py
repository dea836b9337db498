"""Programs that use the adapter API.

BATCH is the script's batch size. With BASELINE set, stand-ins take the toolkit's place, and one
batch holds the rows of two ranks. For a mean loss, that is the same as taking theirs in turn.
"""

import os
import queue
import threading
import types

if "BASELINE" in os.environ:
    import tensorflow as tf

    dp = types.SimpleNamespace(
        rank=lambda: 0,
        size=lambda: 1,
        is_chief=lambda: True,
        shard=lambda data, evaluation=False: data,
        DistributedOptimizer=lambda optimizer: optimizer,
        broadcast_variables=lambda session: None,
        latest_checkpoint=tf.train.latest_checkpoint,
        gather=lambda rows: rows,
        BroadcastHook=tf.train.SessionRunHook,
        Saver=tf.train.Saver,
        FileWriter=tf.summary.FileWriter,
    )
else:
    import din_parallel as dp

    dp.init()

import numpy as np
import tensorflow as tf
from harness import STEPS, case, dense, floats, main, normal, random, squared, start, weights

BATCH = int(os.environ["BATCH"])
ROWS, WIDTH = 78, 5


def sgd(rate=0.05):
    return dp.DistributedOptimizer(tf.train.GradientDescentOptimizer(rate))


def own_directory(name):
    """As on hosts that share no disk."""
    path = f"{name}-{dp.rank()}"
    os.makedirs(path)
    return path


class Regression:
    def __init__(self, rows=ROWS):
        self.data = normal(rows, WIDTH), normal(rows, 2)
        self.x, self.y = floats(None, WIDTH), floats(None, 2)
        self.error = dense(dense(self.x, 6), 2) - self.y
        self.loss = squared(self.error)

    def feeds(self, steps=STEPS):
        x, y = map(dp.shard, self.data)
        starts = range(0, len(x), BATCH)
        for step in range(steps):
            rows = slice(starts[step % len(starts)], starts[step % len(starts)] + BATCH)
            yield {self.x: x[rows], self.y: y[rows]}

    def train(self, update, fetches=(), session=None):
        with session or start() as session:
            steps = [session.run([update, self.loss, fetches], feed)[1:] for feed in self.feeds()]
            return steps, session.run(tf.global_variables())


def batches_of(dataset, session):
    iterator = tf.data.make_initializable_iterator(dataset)
    batch = iterator.get_next()
    session.run(iterator.initializer)
    return until_the_end(lambda: session.run(batch))


def until_the_end(run):
    while True:
        try:
            yield run()
        except tf.errors.OutOfRangeError:
            return


def prefetched(batches):
    waiting = queue.Queue(2)

    def fill():
        for batch in batches:
            waiting.put([batch])
        waiting.put(None)

    threading.Thread(target=fill, daemon=True).start()
    return (batch for (batch,) in iter(waiting.get, None))


def uneven(*columns):
    """Two ranks must drop the one row after `ROWS - 6`, a multiple of their batches."""
    rows = ROWS - 6 + (dp.size() > 1)
    return tf.data.Dataset.from_tensor_slices(tuple(column[:rows] for column in columns))


@case
def minimize():
    model = Regression()
    return model.train(dp.DistributedOptimizer(tf.train.AdamOptimizer(0.01)).minimize(model.loss))


@case
def compute_clip_apply():
    model, optimizer = Regression(), sgd(0.5)
    # The ranks have as many rows as each other, so the mean of their sums is half of the total.
    share = 0.5 if "BASELINE" in os.environ else 1.0
    pairs = optimizer.compute_gradients(0.2 * share * tf.nn.l2_loss(model.error))
    pairs = [(tf.clip_by_value(gradient, -0.02, 0.02), variable) for gradient, variable in pairs]
    return model.train(optimizer.apply_gradients(grads_and_vars=pairs), [g for g, _ in pairs])


@case
def gradients_clip_apply_with_a_table():
    model = Regression()
    ids = tf.argmax(model.x, 1)
    model.loss = squared(model.error + tf.nn.embedding_lookup(weights(200, 2), ids))
    variables = tf.trainable_variables()
    gradients, norm = tf.clip_by_global_norm(tf.gradients(model.loss, variables), 0.05)
    return model.train(sgd(0.5).apply_gradients(zip(gradients, variables)), norm)


@case
def broadcast_after_rank_0_alone_has_restored():
    model, saver = Regression(), tf.train.Saver()
    update, session = sgd().minimize(model.loss), start()
    if dp.is_chief():
        for variable in tf.global_variables():
            variable.load(np.full(variable.shape, 0.1), session)
        prefix = saver.save(session, f"{own_directory('alone')}/model")
        session.run(tf.global_variables_initializer())
        saver.restore(session, prefix)
    dp.broadcast_variables(session)
    return session.run(tf.global_variables()), model.train(update, session=session)


@case
def broadcast_of_variables_that_only_rank_0_has_initialised():
    model = Regression()
    update, session = sgd().minimize(model.loss), tf.Session()
    if dp.is_chief():
        session.run(tf.global_variables_initializer())
    dp.broadcast_variables(session)
    return session.run(tf.global_variables()), model.train(update, session=session)


@case
def broadcast_hook():
    model, offset = Regression(), tf.Variable(1.0 + dp.rank())
    step = tf.train.get_or_create_global_step()
    update = sgd().minimize(model.loss * offset, step)
    hooks = [dp.BroadcastHook(), tf.train.StopAtStepHook(last_step=STEPS)]
    directory = own_directory("monitored") if dp.is_chief() else None
    with tf.train.MonitoredTrainingSession(checkpoint_dir=directory, hooks=hooks) as session:
        seen, feeds = [session.run(offset)], model.feeds()
        while not session.should_stop():
            seen.append(session.run([update, model.loss], next(feeds))[1])
    return seen


@case
def wired_dataset():
    """The last step of a pass has one row, and so an idle rank."""
    columns = normal(ROWS - 5, WIDTH), normal(ROWS - 5, 2)
    dataset = dp.shard(tf.data.Dataset.from_tensor_slices(columns)).batch(BATCH)
    iterator = tf.data.make_initializable_iterator(dataset)
    x, y = iterator.get_next()
    loss = squared(dense(x, 2) - y)
    update, losses = sgd().minimize(loss), []
    with start() as session:
        for _ in range(2):
            session.run(iterator.initializer)
            losses += until_the_end(lambda: session.run([update, loss])[1])
        return losses, session.run(tf.global_variables())


def train_on_fetched(read):
    model = Regression()
    update = sgd().minimize(model.loss)
    with start() as session:
        losses = [
            session.run([update, model.loss], {model.x: x, model.y: y})[1]
            for x, y in read(dp.shard(uneven(*model.data)).batch(BATCH), session)
        ]
        return losses, session.run(tf.global_variables())


@case
def fetched_dataset():
    return train_on_fetched(batches_of)


@case
def fetched_one_shot_dataset():
    def read(dataset, session):
        batch = tf.data.make_one_shot_iterator(dataset).get_next()
        return until_the_end(lambda: session.run(batch))

    return train_on_fetched(read)


@case
def dataset_fetched_in_a_thread():
    return train_on_fetched(lambda *source: prefetched(batches_of(*source)))


@case
def uneven_arrays():
    model = Regression(ROWS + 1)
    model.data = [column[: ROWS + (dp.size() > 1)] for column in model.data]
    return model.train(sgd().minimize(model.loss))


@case
def evaluation_drops_nothing():
    with start() as session:
        dataset = dp.shard(tf.data.Dataset.range(2 * BATCH * dp.size() + 1), evaluation=True)
        read = np.concatenate([*batches_of(dataset.batch(BATCH), session)])
    return np.sort(dp.gather(read)), np.sort(dp.gather(dp.shard(np.arange(7), evaluation=True)))


@case
def one_writer_and_one_reader():
    model, saver, directory = Regression(), dp.Saver(), own_directory("written")
    update, summary = sgd().minimize(model.loss), tf.summary.scalar("loss", model.loss)
    with start() as session, dp.FileWriter(directory, session.graph) as events:
        for step, feed in enumerate(model.feeds(5)):
            events.add_summary(session.run([update, summary], feed)[1], step)
        events.flush()
        prefix = saver.save(session, f"{directory}/model")
    assert bool(os.listdir(directory)) == dp.is_chief()
    assert dp.latest_checkpoint(directory) == prefix
    session = tf.Session()
    saver.restore(session, prefix)
    return prefix, session.run(tf.global_variables()), model.train(update, session=session)


@case
def rank_0_alone_evaluates_saves_and_summarises():
    model, optimizer = Regression(), sgd()
    pairs = optimizer.compute_gradients(model.loss)
    summaries = [tf.summary.histogram("shared", pairs[0][0])]
    if dp.is_chief():
        summaries.append(tf.summary.scalar("own", tf.global_norm([g for g, _ in pairs])))
    update, saver = optimizer.apply_gradients(pairs), dp.Saver()
    directory, everything = own_directory("chief"), dict(zip((model.x, model.y), model.data))
    seen = []
    with start() as session:
        for step, feed in enumerate(model.feeds(12)):
            if dp.is_chief() and step % 3 == 1:
                own = tf.Summary.FromString(session.run([update, summaries], feed)[1][1])
                session.run(summaries, feed)
                seen += [own.value[0].simple_value, session.run(model.loss, everything)]
                saver.save(session, f"{directory}/model")
            else:
                session.run(update, feed)
        return dp.gather(np.array(seen)), session.run(tf.global_variables())


# The rest have no baseline.


@case
def files():
    directory = own_directory("files")
    os.chdir(directory)
    try:
        for name in "ecadb":
            open(name, "w").close()
        seen = [dp.shard(list("ecadb")), dp.shard([*range(5)], evaluation=True)]
        try:
            dp.shard(list("abc" if dp.is_chief() else "cba"))
        except Exception as error:
            seen.append(str(error))
        return seen
    finally:
        os.chdir("..")


@case
def uneven_files():
    paths = [f"{own_directory(name)}/{name}" for name in "ab"]
    for path, batches in zip(paths, (3, 2)):
        np.savetxt(path, normal(batches * BATCH))
    # The ranks' lists must be the same.
    paths = dp.gather(paths)[:2].tolist()

    def batches(files):
        return files.flat_map(tf.data.TextLineDataset).map(tf.strings.to_number).batch(BATCH)

    names = tf.data.Dataset.from_tensor_slices
    x = tf.data.make_one_shot_iterator(batches(names(dp.shard(paths)))).get_next()
    update = sgd().minimize(squared(x - weights(1)))
    with start() as session:
        wired = [*until_the_end(lambda: session.run(update))]
        return len(wired), len([*batches_of(batches(dp.shard(names(paths))), session)])


@case
def steps_counted_between_meetings():
    advance = tf.assign_add(tf.train.get_or_create_global_step(), 1)
    with tf.train.MonitoredTrainingSession(hooks=[tf.train.StepCounterHook(1)]) as session:
        return [session.run(advance) for _ in range(5)]


@case
def metrics():
    # Each rank's scores order its own rows perfectly.
    labels, scores = [[0, 1, 1], [0, 0, 1, 1]][dp.rank()], [[1, 2, 3], [3, 5, 6, 7]][dp.rank()]
    classes, logits = random.randint(6, size=11), random.randint(4, size=(11, 6)).astype("f")
    own = slice(0, 3) if dp.is_chief() else slice(3, None)
    with start() as session:
        hits = session.run(tf.nn.in_top_k(logits, classes, 2))
    return {
        "auc": dp.auc(labels, scores),
        "auc of one rank's rows": dp.auc(*([labels, scores] if dp.rank() else [[], []])),
        "top 2": [dp.top_k_accuracy(classes[own], logits[own], 2), hits.mean()],
        "mean": dp.mean(np.mean(scores), len(scores)),
        "mean without rank 0": dp.mean(2.0 if dp.rank() else np.nan, dp.rank()),
        "gather": dp.gather(scores).tolist(),
        "large gather": dp.gather(np.full((5000 * dp.rank(), 2), "word")).shape,
    }


@case
def restore_of_a_missing_checkpoint():
    weights(2)
    try:
        dp.Saver().restore(tf.Session(), "./absent")
    except ValueError as error:
        return str(error)


@case
def unwrapped_optimizer():
    model = Regression()
    return model.train(tf.train.AdamOptimizer().minimize(model.loss))


@case
def fed_gradients():
    model, variable = Regression(), tf.trainable_variables()[0]
    (gradient,), fed = tf.gradients(model.loss, variable), floats(WIDTH, 6)
    update = sgd().apply_gradients([(fed, variable)])
    with start() as session:
        for feed in model.feeds(3):
            session.run(update, {fed: session.run(gradient, feed)})


@case
def identical_batches():
    model = Regression()
    update = sgd().minimize(model.loss)
    with start() as session:
        for _ in range(10):
            session.run(update, {model.x: normal(BATCH, WIDTH), model.y: normal(BATCH, 2)})


if __name__ == "__main__":
    main()
