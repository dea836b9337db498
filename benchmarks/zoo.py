"""Times thirteen TF1 scripts of common kinds on made-up data, and prints one table.

Each model has its own report in a directory of --out. A model that is complete there is not run
again, so an interrupted zoo goes on where it stopped.
"""

from __future__ import annotations

import argparse
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple, Sequence

import zoo_table
from line_ups import HERE, LIMIT, ONE_TUNED
from zoo_table import AUTO_SHARES, FIXED_SHARES

from din_parallel import processes
from din_parallel.bench import contenders, reports, rounds
from din_parallel.bench.contenders import PLAIN, RIVAL, SPLIT, TUNED, Contender
from din_parallel.bench.timing import Settings
from din_parallel.config import AUTO, EQUAL
from din_parallel.errors import ToolkitError, UsageError
from din_parallel.launch.hosts import Host
from din_parallel.launch.options import count_of


class Model(NamedTuple):
    name: str
    batch: int
    # The steps that are timed. The plain script takes a few seconds for them on two cores.
    measured: int
    warm_up: int

    def command(self, ranks: int = 1) -> list[str]:
        """The script, at one rank's share of the batch."""
        script = HERE / "zoo_models" / f"{self.name}.py"
        return [str(script), f"--batch_size={max(1, self.batch // ranks)}"]


MODELS = {
    model.name: model
    for model in (
        Model("decode", 64, 140, 30),
        Model("dense", 256, 44, 12),
        Model("lists", 20480, 64, 16),
        Model("table", 1024, 36, 12),
        Model("tiny", 128, 6000, 1000),
        Model("cifar", 128, 44, 12),
        Model("text_cnn", 64, 90, 20),
        Model("language_model", 20, 48, 12),
        Model("tagger", 32, 72, 16),
        # Its two kinds of step take turns, so both counts are even.
        Model("dcgan", 64, 76, 24),
        Model("autoencoder", 128, 240, 50),
        Model("ncf", 256, 1400, 250),
        Model("ngcf", 1024, 16, 6),
    )
}
CONTENDERS = ("plain", "tuned", "limit", "fixed", "auto")

_FIGURES, _UNFINISHED = "zoo.json", ".unfinished"
_EXPLAIN_SECONDS = 300


def line_up(model: Model, ranks: int) -> dict[str, Contender]:
    def script(name: str, kind: str, slots: int, devices: int, shares: str = AUTO) -> Contender:
        here = [Host("localhost", slots)]
        return contenders.of_script(name, kind, model.command(), here, devices, shares)

    # Passing on each step as it ends would take a share of a short step from the cores.
    limit = [sys.executable, str(HERE / "limit.py"), "--afterwards", str(ranks), "{steps}"]
    limit += [str(model.warm_up), "{out}", *model.command(ranks)]
    return {
        "plain": script(PLAIN, PLAIN, 1, 1),
        "tuned": script(ONE_TUNED, TUNED, 1, ranks),
        "limit": contenders.of_program(LIMIT, limit, RIVAL),
        "fixed": script(FIXED_SHARES, SPLIT, ranks, ranks, EQUAL),
        "auto": script(AUTO_SHARES, SPLIT, ranks, ranks),
    }


def estimate_in(explanation: str, ranks: int) -> float | None:
    found = re.search(rf"Estimated gain: (\d+\.\d+)x on {ranks} ranks", explanation)
    return float(found[1]) if found else None


def _explain(model: Model, log: Path) -> str:
    """A failure leaves the table without an estimate, and its cause in the log."""
    words = [sys.executable, "-m", "din_parallel", "explain", *model.command()]
    with log.open("wb") as output:
        process = processes.start(words, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            process.wait(_EXPLAIN_SECONDS)
        except subprocess.TimeoutExpired:
            print(f"explain gave no answer in {_EXPLAIN_SECONDS} s. Its log: {log}")
        finally:
            process.kill()
            process.wait()
    return log.read_text(errors="replace")


def _measure(model: Model, options: dict[str, Any], directory: Path) -> dict[str, Any]:
    everyone = line_up(model, options["ranks"])
    chosen = [everyone[name] for name in options["contenders"]]
    settings = Settings(model.warm_up + model.measured, model.warm_up, options["repeats"])
    rounds.claim(directory)
    results = rounds.compete(f"{model.name}, {model.batch} rows", chosen, settings, directory)
    if not results["complete"]:
        raise KeyboardInterrupt
    estimate = None
    # The estimate is judged against these two, and says nothing without them.
    if {"tuned", "fixed"} <= set(options["contenders"]):
        estimate = estimate_in(_explain(model, directory / "explain.txt"), options["ranks"])
    return {"options": options, "estimate": estimate}


def _finished(directory: Path) -> dict[str, Any] | None:
    if not (directory / _FIGURES).exists() or (directory / _UNFINISHED).exists():
        return None
    return {**json.loads((directory / _FIGURES).read_text()), **reports.read(directory)}


def measure(
    out: Path,
    ranks: int,
    repeats: int,
    only: Sequence[str] = (),
    among: Sequence[str] = CONTENDERS,
) -> dict[str, Any]:
    """Returns the runs and the estimate of each model that is complete in `out`, by name."""
    chosen = [name for name in CONTENDERS if name in among]
    options = {"ranks": ranks, "repeats": repeats, "contenders": chosen}
    done = {name: found for name in MODELS for found in [_finished(out / name)] if found}
    for name, found in done.items():
        if found["options"] != options:
            raise UsageError(
                f"{out / name} was measured with other ranks, repeats or contenders, and is kept. "
                "Choose another --out."
            )
    for name in only or MODELS:
        directory = out / name
        print(f"\n--> {name}{': done before' * (name in done)}", flush=True)
        if name in done:
            continue
        # Only what an interrupted run of this model has left.
        if (directory / _UNFINISHED).exists():
            shutil.rmtree(directory)
        elif directory.exists():
            raise UsageError(f"{directory} is not the zoo's. Choose another --out.")
        directory.mkdir(parents=True)
        (directory / _UNFINISHED).touch()
        figures = _measure(MODELS[name], options, directory)
        (directory / _FIGURES).write_text(json.dumps(figures) + "\n")
        (directory / _UNFINISHED).unlink()
        done[name] = {**figures, **reports.read(directory)}
    return {
        name: {key: done[name][key] for key in ("runs", "estimate")}
        for name in MODELS
        if name in done
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=[], choices=MODELS, metavar="MODEL")
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS, choices=CONTENDERS)
    parser.add_argument("--ranks", type=count_of("ranks", 2), default=2)
    parser.add_argument("--repeats", type=count_of("repeats"), default=3)
    flags = parser.parse_args()
    try:
        models = measure(
            flags.out.resolve(), flags.ranks, flags.repeats, flags.only, flags.contenders
        )
    except (ToolkitError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(f"Interrupted. To go on, give the same directory: --out {flags.out}")
    summary = zoo_table.summary(models)
    (flags.out / "summary.md").write_text(summary)
    print(f"\n{summary}\nThe reports are in {flags.out}.")


if __name__ == "__main__":
    main()
