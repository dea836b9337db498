"""Custom ops that are declared to treat rows apart, rightly and wrongly."""

import argparse
import sys
from pathlib import Path

import launching
import numpy as np
import pytest

from din_parallel.bench import contenders
from din_parallel.commands.main import main
from din_parallel.config import Job, Rowwise
from din_parallel.errors import UsageError
from din_parallel.launch import training
from din_parallel.launch.hosts import Host

ROOT = Path(__file__).resolve().parents[3]
sys.path.append(str(ROOT / "benchmarks"))

import op_library  # noqa: E402

SCRIPT = ROOT / "tests" / "scripts" / "custom_ops.py"
SCALE, GRADIENT = "ApplyScale:whole=weights", "ScaleGrad:whole=weights:sums=of_weights"
TWICE = "Twice:stateless"
TRUE = [SCALE, GRADIENT, TWICE]


def flags(claims):
    return [f"--rowwise={claim}" for claim in claims]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return op_library.build(SCRIPT.with_suffix(".cc"), tmp_path_factory.mktemp("ops"), "-O0")


@pytest.fixture(scope="module")
def run(forked, library):
    def launch(claims, *words):
        options = ["--shares=equal", *flags(claims)]
        return launching.run_forked(forked, SCRIPT, library, *words, options=options)

    return launch


@pytest.fixture(scope="module")
def expected(forked, library):
    """The script declares its ops here too, which must do no harm."""
    return forked("run", "--plain", SCRIPT, library, "declare").json()


@pytest.mark.every_stack
@pytest.mark.parametrize("claims, words", [(TRUE, []), ([], ["declare"])], ids=["option", "python"])
def test_declared_ops_are_divided_and_give_the_result_of_one_device(run, expected, claims, words):
    outcome = run(claims, *words)

    np.testing.assert_allclose(outcome.json(), expected, rtol=1e-5)
    assert outcome.report["mode"] == "split"
    assert outcome.report["train_steps"] == {"split": 5, "single": 0}
    assert outcome.report["divided_share"] > 0.7


def test_explain_counts_the_declared_cost_and_gathers_nothing(forked, library):
    claims = [f"{SCALE}:cost=1e6", GRADIENT, TWICE]

    text = forked("explain", *flags(claims), SCRIPT, library).succeeded().stdout

    assert "About 100.0% of its arithmetic (1.8e+07 operations)" in text
    assert "allreduce" in text and "allgather" not in text


@pytest.mark.parametrize(
    "op, word",
    [
        ("Leak", "leak-beside-large-rows"),
        ("Leak", "leak-behind-zeros"),
        ("Leak", "leak-in-fetch"),
        ("Leak", "leak-in-evaluation"),
        ("Overflow", "overflow"),
    ],
)
def test_an_op_that_mixes_rows_is_refused_wherever_it_shows(run, op, word):
    outcome = run([*TRUE, op], word)

    assert outcome.status == 3
    assert f"a declaration is false. The {op} op" in outcome.stderr
    assert f"declaration {op} is at fault, not din-parallel" in outcome.stderr
    assert "please report" not in outcome.stderr


@pytest.mark.parametrize(
    "claims, words, blamed",
    [
        ([*TRUE, "Leak"], ["leak-in-loop"], "Leak"),
        ([SCALE, "ScaleGrad:whole=weights", TWICE], [], "ScaleGrad:whole=weights"),
        (["ApplyScale", GRADIENT, TWICE], [], "ApplyScale"),
    ],
    ids=["in a loop", "a sum is not named", "a weight is not named"],
)
def test_a_failed_trial_blames_the_declaration(run, claims, words, blamed):
    outcome = run(claims, *words)

    (advice,) = (line for line in outcome.stderr.splitlines() if "row-wise declaration" in line)
    assert outcome.status == 3
    assert f" {blamed} " in advice and "at fault, not din-parallel" in advice
    assert "please report" not in outcome.stderr


def test_verify_fails_on_a_false_claim_and_names_the_declarations(forked, library):
    words = [*flags([*TRUE, "Leak"]), SCRIPT, library, "leak-in-model"]

    outcome = forked("verify", *words, ranks=2)

    assert outcome.status == 1
    assert "Leak. If verify passes without that, a declaration is at fault" in outcome.stdout


@pytest.mark.parametrize(
    "claims, words, cause",
    [
        (["Twise"], [], "TensorFlow has no op called Twise"),
        (["Twice"], [], "Twice is registered as stateful"),
        (["ApplyScale"], ["declare"], "the op is already declared as ApplyScale:whole=weights"),
        (TRUE, ["shapeless"], "the number of axes of its output y is not known"),
    ],
)
def test_a_declaration_that_cannot_be_used_stops_the_script(forked, library, claims, words, cause):
    outcome = forked("explain", *flags(claims), SCRIPT, library, *words)

    assert outcome.status == 3
    assert cause in outcome.stderr and "Traceback" not in outcome.stderr


@pytest.mark.every_stack
@pytest.mark.parametrize(
    "text, cause",
    [
        ("NoSuchOp", "no op called NoSuchOp"),
        ("Roll:whole=shifts", "no input called shifts. It has input, shift, axis"),
        ("Roll:sums=input", "no output called input. It has output"),
        ("Roll:whole=input,shift,axis", "every input of Roll is declared whole"),
        ("MatMul", "already knows"),
        ("Reshape", "already knows"),
        ("RandomShuffle:stateless", "already knows"),
        ("ControlTrigger", "has no input"),
    ],
)
def test_a_claim_must_fit_the_definition_of_its_op(text, cause):
    from din_parallel.graph import declared

    with pytest.raises(UsageError, match=cause):
        declared.declare(Rowwise.parse(text))


@pytest.mark.parametrize(
    "words, cause",
    [
        (["run", "--rowwise=zero_out"], "'zero_out' is not the name of an op"),
        (["run", "--rowwise=A,B"], "Declare one op at a time"),
        (["verify", "--rowwise=A:sum=y"], "'sum=y' in 'A:sum=y' means nothing"),
        (["explain", "--rowwise=A:whole="], "'' is not the name of an input or output of A"),
        (["bench", "--rowwise=A:cost=much"], "the cost of A is 'much'"),
        (["run", "--rowwise=A:cost=nan"], "the cost of A is nan"),
        (["run", "--rowwise=A:whole=x:whole=w"], "has whole twice"),
        (["run", "--rowwise=A", "--rowwise=A:whole=w"], "declares both A and A:whole=w"),
        (["run", "--rowwise=A", "--mode=replicate"], "--rowwise is for split mode"),
    ],
)
def test_a_malformed_option_is_a_usage_error(words, cause, capfd):
    assert main([*words, str(SCRIPT)]) == 2
    assert cause in capfd.readouterr().err


def test_deploy_and_bench_pass_the_declarations_on():
    parser = argparse.ArgumentParser()
    training.add_options(parser)
    assert training.words(parser.parse_args(flags(TRUE))) == flags(TRUE)

    line_up = contenders.line_up(["a.py"], [[Host("localhost", 2)]], ["split", "replicate"], TRUE)

    jobs = [Job.decode(contender.command(Path("out"), 5)[-2]) for contender in line_up]
    assert {(job.mode, job.rowwise) for job in jobs} == {
        ("plain", ()),
        ("split", tuple(TRUE)),
        ("replicate", ()),
    }


@pytest.mark.every_stack
def test_under_plain_python_a_declaration_starts_nothing():
    source = (
        "import sys, din_parallel; din_parallel.declare_rowwise('Any', whole='w');"
        "print({'tensorflow', 'horovod', 'mpi4py', 'din_parallel.adapter.api'} & {*sys.modules})"
    )

    assert launching.python("-c", source).succeeded().stdout == "set()\n"
