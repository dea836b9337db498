"""`deploy slurm`, with its scripts submitted to a real Slurm of one node."""

import contextlib
import os
import re
import shutil
import subprocess
import time

import deploying
import launching
import psutil
import pytest
import wrapping
from deploying import AWKWARD, TRAINER, deploy
from enclosure import Enclosure
from launching import Launch, write

CONFIGURATION = """
    ClusterName=test
    SlurmctldHost=enclosure(127.0.0.1)
    SlurmUser=root
    AuthInfo=socket=/run/munge.socket
    StateSaveLocation={home}/state
    SlurmdSpoolDir={home}/spool
    SlurmctldLogFile={home}/slurmctld.log
    SlurmdLogFile={home}/slurmd.log
    SlurmctldPidFile=/run/slurmctld.pid
    SlurmdPidFile=/run/slurmd.pid
    TmpFS={home}
    MailProg=/bin/true
    ProctrackType=proctrack/linuxproc
    TaskPlugin=task/affinity
    SelectType=select/cons_tres
    SelectTypeParameters=CR_CPU
    SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
    SlurmdParameters=config_overrides
    GresTypes=gpu
    NodeName=enclosure NodeAddr=127.0.0.1 CPUs=16 Gres=gpu:2
    PartitionName=all Nodes=ALL Default=YES
    PartitionName=generous Nodes=ALL DefCpuPerGPU=6
"""


class Slurm:
    def __init__(self, enclosure, variables):
        self.enclosure = enclosure
        self._variables = {**os.environ, **variables}

    def call(self, *words, cwd="/", **variables):
        command = [*self.enclosure.enter(cwd), *map(str, words)]
        environment = {**self._variables, **variables}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def submit(self, directory, *words, sbatch=(), **variables):
        (directory / "job.sbatch").write_text(deploy("slurm", "--name=job", *words))
        number = self.call(
            "sbatch", "--parsable", *sbatch, "job.sbatch", cwd=directory, **variables
        )
        return Job(self, number, directory / f"job-{number}.out")


class Job:
    def __init__(self, slurm, number, log):
        self._slurm, self.number, self._log = slurm, number, log

    def log(self):
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    def facts(self):
        return dict(
            re.findall(r"(\S+?)=(\S*)", self._slurm.call("scontrol", "show", "job", self.number))
        )

    def has_ended(self):
        return self.facts()["JobState"] not in ("PENDING", "RUNNING", "COMPLETING")

    def wait_for(self, text):
        until(lambda: text in self.log() or self.has_ended(), self.log)
        assert text in self.log()

    def finish(self, seconds=launching.TIMEOUT):
        """The exit status."""
        until(self.has_ended, self.log, seconds)
        assert not self.ranks()
        return int(self.facts()["ExitCode"].partition(":")[0])

    def ranks(self):
        everyone = self._slurm.enclosure.first_process.children(recursive=True)
        found = {}
        for process in everyone:
            with contextlib.suppress(psutil.Error):
                variables = process.environ()
                if variables.get("SLURM_JOB_ID") == self.number and "PMIX_RANK" in variables:
                    found[int(variables["PMIX_RANK"])] = process
        return found


def until(condition, describe, seconds=launching.TIMEOUT):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, describe()
        time.sleep(0.2)


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    path = os.pathsep.join([str(launching.BIN), os.environ["PATH"], "/usr/sbin"])
    if not all(shutil.which(name, path=path) for name in ("slurmctld", "slurmd", "munged")):
        pytest.skip("needs the packages slurmctld, slurmd, slurm-client and munge")
    home = tmp_path_factory.mktemp("slurm")
    for name in ("state", "spool"):
        (home / name).mkdir()
    (home / "key").write_bytes(os.urandom(128))
    (home / "key").chmod(0o600)
    write(home / "gres.conf", "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    configuration = write(home / "slurm.conf", CONFIGURATION.format(home=home))
    variables = {"PATH": path, "SLURM_CONF": str(configuration), "TMPDIR": str(home)}
    munge = [f"--{name}-file=/run/munge.{name}" for name in ("pid", "seed", "log")]
    munge += [f"--key-file={home}/key", "--socket=/run/munge.socket"]
    with contextlib.ExitStack() as stack:
        enclosure = stack.enter_context(Enclosure(home, {"/etc/hosts": "127.0.0.1 enclosure\n"}))
        cluster = Slurm(enclosure, variables)
        cluster.call("munged", "--force", *munge)
        for daemon in ("slurmctld", "slurmd"):
            stack.enter_context(Launch([*enclosure.enter(home), daemon, "-D"], env=variables))
        until(
            lambda: cluster.call("sinfo", "--noheader", "--format=%T") == "idle",
            lambda: [log.read_text() for log in home.glob("*.log")],
            30,
        )
        yield cluster


@pytest.mark.parametrize(
    "launcher, mode, batch", [("srun", "split", 8), ("mpirun", "replicate", 4)]
)
def test_job_trains_as_a_plain_run(slurm, tmp_path, launcher, mode, batch):
    options = ["--slots=2", f"--launcher={launcher}", f"--mode={mode}", "--shares=equal"]
    job = slurm.submit(tmp_path, *options, "--", TRAINER, 6, batch, *AWKWARD)
    weights = deploying.plain_weights()

    assert job.finish() == 0, job.log()
    deploying.assert_trained_as_plain(job.log(), weights)


def test_each_python_of_a_wrapper_trains_in_the_jobs_slots(slurm, tmp_path):
    program = wrapping.write_whole(tmp_path)
    job = slurm.submit(tmp_path, "--slots=2", "--shares=equal", "--", "--exec", program, 0)

    assert job.finish() == 0, job.log()
    wrapping.assert_trained_as_plain(tmp_path, job.log())


@pytest.mark.parametrize(
    "options, sbatch, cores",
    [
        (["--gpus"], [], 8),
        (["--gpus", "--launcher=mpirun"], [], 8),
        (["--gpus"], ["--gpus-per-task=1"], 8),
        ([], ["--gpus=2", "--cpus-per-gpu=5"], 10),
        ([], ["--gres=gpu:2", "--partition=generous"], 12),
    ],
)
def test_each_rank_gets_a_gpu_the_jobs_cores_and_the_variables(
    slurm, tmp_path, three_gpus, options, sbatch, cores
):
    words = ["--slots=2", *options, *deploying.survey("seen")]
    job = slurm.submit(tmp_path, *words, sbatch=sbatch, PATH=three_gpus["PATH"])

    assert job.finish() == 0, job.log()
    ranks = deploying.surveyed(tmp_path / "seen", ranks=2)
    assert [rank["CUDA_VISIBLE_DEVICES"] for rank in ranks] == ["0", "1"]
    # Slurm believes in more cores than the machine may have, so only its own count tells.
    assert [int(rank["SLURM_CPUS_ON_NODE"]) for rank in ranks] == [cores] * 2
    if "--launcher=mpirun" not in options:
        assert {rank["SLURM_CPU_BIND_TYPE"] for rank in ranks} == {"none"}
        assert {rank["SLURMD_TRES_BIND"] for rank in ranks} == {"gpu:none"}


def test_tasks_that_each_call_their_gpu_0_are_taken(slurm, tmp_path):
    """That is how cgroups show GPUs, which this Slurm cannot use."""
    listing = 'echo "0, GPU-$SLURM_LOCALID"'
    driver = launching.write_program(tmp_path / "driver/nvidia-smi", listing).parent
    path = os.pathsep.join([str(driver), str(launching.BIN), os.environ["PATH"]])
    words = ["--slots=2", "--gpus", "--env=CUDA_VISIBLE_DEVICES=0", *deploying.survey("seen")]

    job = slurm.submit(tmp_path, *words, sbatch=["--gpus-per-task=1"], PATH=path)

    assert job.finish() == 0, job.log()
    deploying.surveyed(tmp_path / "seen", ranks=2)


def test_array_runs_each_job_of_a_queue_file(slurm, tmp_path):
    jobs = "jobs: [{name: j, command: [mktemp, '{dir}/{x}XXX'], grid: {x: [a, b]}, slices: 2}]"
    write(tmp_path / "my jobs.yaml", jobs)
    (tmp_path / "array.sbatch").write_text(
        deploy("slurm", "--queue", tmp_path / "my jobs.yaml", "--at-once=2")
    )

    number = slurm.call("sbatch", "--parsable", "array.sbatch", cwd=tmp_path)
    until(
        lambda: not slurm.call("squeue", "--noheader", f"--jobs={number}"),
        lambda: [log.read_text() for log in tmp_path.glob("*.out")],
    )

    made = sorted((p.parent.name, p.name[0]) for p in tmp_path.glob("my jobs.runs/jobs/*/*"))
    assert made == [("j-xa", "a")] * 2 + [("j-xb", "b")] * 2


def test_array_has_the_variables_and_cores_for_its_gpus(slurm, tmp_path, three_gpus):
    write(tmp_path / "work.sh", 'printf %s "$NOTE $SLURM_CPUS_ON_NODE $CUDA_VISIBLE_DEVICES" >seen')
    jobs = write(tmp_path / "jobs.yaml", "jobs: [{name: j, command: [sh, work.sh], devices: 2}]")
    write(
        tmp_path / "array.sbatch", deploy("slurm", f"--queue={jobs}", "--gpus", "--env=NOTE=$a 'b'")
    )

    slurm.call("sbatch", "--wait", "array.sbatch", cwd=tmp_path, PATH=three_gpus["PATH"])

    assert (tmp_path / "seen").read_text() == "$a 'b' 8 0,1"


def test_scancel_saves_and_the_next_job_resumes(slurm, tmp_path):
    options = ["--slots=2", "--checkpoint-dir=saved", "--max-restarts=1", "--", TRAINER]
    job = slurm.submit(tmp_path, *options, 10**6, 8)
    job.wait_for("step 3\n")

    slurm.call("scancel", job.number)

    assert job.finish(seconds=30) == 143, job.log()
    saved = deploying.assert_saved_last_step(tmp_path / "saved", job.log())
    resumed = slurm.submit(tmp_path, *options, saved + 1, 8)
    assert resumed.finish() == 0, resumed.log()
    assert f"replayed {saved} training steps" in resumed.log()
    assert "1 of 1 training steps" in resumed.log()


def test_scancel_saves_under_mpirun_too(slurm, tmp_path):
    options = ["--slots=2", "--launcher=mpirun", "--mode=replicate", "--checkpoint-dir=saved"]
    job = slurm.submit(tmp_path, *options, "--", TRAINER, 10**6, 4)
    job.wait_for("step 3\n")

    slurm.call("scancel", job.number)

    # mpirun lingers for 20 s, and shows no more of the ranks' output.
    until(lambda: not job.ranks(), job.log, 30)
    assert deploying.saved_step(tmp_path / "saved") >= 3


def test_lost_rank_is_relaunched_and_a_warning_signal_stops_the_job(slurm, tmp_path):
    options = ["--slots=2", "--mode=replicate", "--checkpoint-dir=saved", "--max-restarts=2"]
    job = slurm.submit(tmp_path, *options, "--", TRAINER, 10**6, 4)
    job.wait_for("step 3\n")

    job.ranks()[1].kill()
    until(lambda: "step 3" in job.log().partition("Starting them again")[2], job.log, 60)
    slurm.call("scancel", "--batch", "--signal=USR1", job.number)

    assert job.finish(seconds=30) == 143, job.log()
    assert job.log().count("Starting them again") == 1
    deploying.assert_saved_last_step(tmp_path / "saved", job.log())


@pytest.mark.parametrize("status, starts", [(143, 3), (3, 1)])
def test_restarts_are_counted_and_a_refusal_gets_none(slurm, tmp_path, status, starts):
    script = write(tmp_path / "a.py", f"print('started'); raise SystemExit({status})")

    job = slurm.submit(tmp_path, "--max-restarts=2", script)

    assert (job.finish(), job.log().count("started\n")) == (status, starts)


def test_slurm_reads_the_request(slurm, tmp_path):
    options = ["--slots=2", "--gpus", "--cpus-per-slot=3"]
    job = slurm.submit(tmp_path, *options, "a.py", sbatch=["--hold"])

    facts = job.facts()
    assert (facts["JobName"], facts["NumTasks"], facts["CPUs/Task"]) == ("job", "2", "3")
    assert facts["TresPerNode"].endswith("gpu:2")
    assert "\n#SBATCH --nodes=5\n" in deploy("slurm", "--hosts=5", "a.py")
