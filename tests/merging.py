"""Launches scripts/merged.py, and spells out its model's training in NumPy."""

import numpy as np
from replicas import run_replicas

ROWS, EVERY = 48, 3
X = np.linspace(-1, 1, ROWS)


def merged(directory, cases, *options):
    options = [f"--merge-every={EVERY}", *options]
    return run_replicas("merged.py", directory, 2, {"OUT": directory}, cases, options)


def by_rank(replicas, name):
    return [replica.value(name) for replica in replicas]


def spelled_out(batches, steps):
    """`batches` has each rank's. It takes an equal part of them in each step."""
    state, losses = np.array([0.5, -0.5, 0, 0, 0]), np.zeros(steps)
    for first in range(0, steps, EVERY):
        states = [state.copy() for _ in batches]
        for own, theirs in zip(states, batches):
            line, slot, average, each = own[:2], own[2:4], own[4:], len(theirs) // steps
            for index in range(first * each, min(first + EVERY, steps) * each):
                x = X[theirs[index]]
                error = line[0] * x + line[1] - x * x - x
                losses[index // each] += (index % each == 0) * np.mean(error**2) / len(batches)
                slot[:] = 0.5 * slot + [np.mean(2 * error * x), np.mean(2 * error)]
                line -= 0.1 * slot
                average -= 0.25 * (average - x.mean())
        state = np.average(states, 0, [len(theirs) for theirs in batches])
    state = state.astype(np.float32)
    return {
        "line": state[:2],
        "slot": state[2:4],
        "average": state[4],
        "losses": [*losses.astype("f")],
    }
