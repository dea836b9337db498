"""Runs the cases in tests/scripts in replicate mode, where every rank has results."""

import pickle

import launching
from conformance import SCRIPTS, Results

_TIMEOUT = 600


def run_replicas(script, directory, ranks, env, cases=(), options=()):
    """The results of each rank, in no particular order. With `ranks=None`, of a plain process."""
    arguments = [SCRIPTS / script, directory / f"{ranks}-PID.pickle", *cases]
    if ranks is None:
        outcome = launching.plain(*arguments, env=env, timeout=_TIMEOUT)
    else:
        options = ["--mode", "replicate", *options]
        outcome = launching.run(*arguments, ranks=ranks, options=options, env=env, timeout=_TIMEOUT)
    paths = list(directory.glob(f"{ranks}-*.pickle"))
    assert len(paths) == (ranks or 1), outcome.stderr
    return [Results(outcome, pickle.loads(path.read_bytes())) for path in paths]
