"""Runs the cases in tests/scripts in replicate mode, where every rank has results."""

import functools
import pickle
from typing import List, NamedTuple

import launching
from conformance import SCRIPTS, Results, assert_same

_TIMEOUT = 900


def run_replicas(script, directory, ranks, env, cases=(), options=(), forked=None):
    """Return the results of each rank, in their order. With `ranks=None`, of a plain process.

    A script that writes no file of TensorFlow's starts sooner with the fixture `forked`.
    """
    arguments = [SCRIPTS / script, directory / f"{ranks}-RANK.pickle", *cases]
    how = {"cwd": directory, "env": env, "timeout": _TIMEOUT}
    if ranks is None:
        outcome = launching.plain(*arguments, **how)
    else:
        launch = functools.partial(launching.run_forked, forked) if forked else launching.run
        outcome = launch(*arguments, ranks=ranks, options=["--mode=replicate", *options], **how)
    paths = sorted(directory.glob(f"{ranks}-*.pickle"))
    assert len(paths) == (ranks or 1), outcome.stderr
    return [Results(outcome, pickle.loads(path.read_bytes())) for path in paths]


def selected(request, names):
    """Return the cases that the module's selected tests need. One with no `name` needs all."""
    items = [item for item in request.session.items if item.module is request.module]
    wanted = {
        item.callspec.params.get("name") if hasattr(item, "callspec") else None for item in items
    }
    return [name for name in names if name in wanted or None in wanted]


def take_in_turn(directory, cases_by_settings):
    """Run the reference of scripts/in_turn.py, with settings such as "ranks=2", in one launch."""
    words = [f"{name}@{how}" for how, names in cases_by_settings.items() for name in names]
    return run_replicas("replicated.py", directory, None, {}, words)[0]


class Job(NamedTuple):
    """A launch of scripts/replicated.py."""

    replicas: List[Results]

    @classmethod
    def run(cls, forked, directory, ranks, cases, options=(), **env):
        return cls(run_replicas("replicated.py", directory, ranks, env, cases, options, forked))

    @property
    def outcome(self):
        return self.replicas[0].outcome

    def results(self, name):
        return [replica.value(name)["result"] for replica in self.replicas]

    def assert_equals(self, reference, name, settings):
        for result in self.results(name):
            assert_same(result, reference.value(f"{name}@{settings}")["result"], name)

    def assert_replicated_in_silence(self):
        outcome = self.outcome.succeeded()
        report, first = outcome.report, self.replicas[0]
        steps = sum(first.value(name)["steps"] for name in first.cases)

        assert (report["version"], report["mode"]) == (1, "replicate")
        assert report["world_size"] == len(report["peak_memory_bytes"]) == len(self.replicas)
        assert report["train_steps"] == {"split": steps, "single": 0}
        assert (report["dropped_rows"], report["drift_repairs"]) == (0, 0)
        # Gradients that are not gated do race with their updates, which shows on a busy machine.
        races = [text for text in report["warnings"] if "leaves open whether the Apply" in text]
        assert (report["warnings"], report["summed_loss"]) == (races, False)
        assert outcome.stderr.count("din-parallel: warning") == len(races)
