"""Joining an outer launcher, and the launchers that cannot work."""

import launching
import pytest
from launching import DIN_PARALLEL, write


@pytest.fixture
def script(tmp_path):
    return write(tmp_path / "a.py", "print('started')")


def test_ranks_know_their_place_and_horovod_starts_without_mpi_variables(tmp_path):
    program = write(
        tmp_path / "join.py",
        """
        import os
        from din_parallel.launch import environment
        from din_parallel.runtime.world import join

        world = join()
        environment.restore(environment.without_mpi(os.environ))
        import horovod.tensorflow as hvd

        hvd.init(world.comm)
        places = world.allgather([*world[:4], hvd.rank(), hvd.size()])
        hvd.shutdown()
        world.leave()
        if world.rank == 0:
            print(places)
        """,
    )

    outcome = launching.execute([*launching.mpirun(2), "python", program])

    assert outcome.json() == [[0, 2, 0, 2, 0, 2], [1, 2, 1, 2, 1, 2]]


@pytest.mark.parametrize(
    "variable", ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "HOROVOD_SIZE"]
)
def test_rank_that_mpi_calls_alone_does_not_train(script, variable):
    outcome = launching.run(script, ranks=None, env={variable: 4})

    assert (outcome.status, outcome.stdout) == (1, "")
    assert f"({variable}=4), but MPI says that this one is alone" in outcome.stderr


def test_gloo_is_refused_with_the_way_forward(script):
    gloo = {"HOROVOD_CONTROLLER": "gloo", "HOROVOD_RANK": 0, "HOROVOD_SIZE": 2}

    outcome = launching.run(script, ranks=None, env=gloo)

    assert (outcome.status, outcome.stdout) == (2, "")
    assert "horovodrun --mpi" in outcome.stderr


@pytest.mark.parametrize("options", [["-np", "2"], ["--plain"]])
def test_own_launching_inside_a_job_is_an_error(script, options):
    outcome = launching.execute([*launching.mpirun(2), *DIN_PARALLEL, "run", *options, script])

    assert (outcome.status, outcome.stdout) == (2, "")
    assert "already a rank of a job" in outcome.stderr


def test_np_works_in_a_slurm_step_of_one_task(script):
    outcome = launching.run(script, env={"SLURM_STEP_NUM_TASKS": 1}).succeeded()

    assert outcome.report["world_size"] == 2


@pytest.mark.parametrize("package", ["horovod", "mpi4py"])
def test_missing_package_names_the_setup_command(script, tmp_path, package):
    write(tmp_path / "sitecustomize.py", f"import sys; sys.modules[{package!r}] = None")

    outcome = launching.run(script, env={"PYTHONPATH": tmp_path})

    assert (outcome.status, outcome.stdout) == (1, "")
    assert outcome.stderr.count(f"{package}. Run `din-parallel setup`") == 1
