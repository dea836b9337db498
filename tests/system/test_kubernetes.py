"""The commands of `deploy kubernetes`'s manifests, run as the first processes of pods.

A pod is a set of namespaces on a private bridge. The tests play the kubelet and the MPI operator.
"""

import contextlib
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import deploying
import launching
import psutil
import pytest
import wrapping
from deploying import AWKWARD, TRAINER, expand, manifests, pod_of
from din_data import write_synthetic
from enclosure import Enclosure
from launching import Launch, write

RIVALS = Path(__file__).resolve().parents[2] / "benchmarks" / "rivals"
WORKERS = [f"job-worker-{index}.job.team.svc" for index in range(2)]
# What the cluster's DNS knows: each name's last byte of an address.
ADDRESSES = {
    "job-launcher.job": 10,
    WORKERS[0]: 11,
    WORKERS[1]: 12,
    "job-0.job": 13,
    "job-1.job": 14,
}
# Gives a pod an interface on the enclosure's bridge, and its host name.
ATTACH = """
    set -e
    ip link add eth0 type veth peer name "pod$1" netns 1
    nsenter --net=/proc/1/ns/net ip link set "pod$1" master bridge0 up
    ip address add "192.0.2.$1/24" dev eth0
    ip link set eth0 up
    ip link set lo up
    hostname "$2"
    shift 2
    exec unshare --pid --fork --kill-child --mount-proc "$@"
"""


class Cluster(contextlib.ExitStack):
    def __init__(self, home):
        super().__init__()
        self.home = home
        key = home / ".ssh/id_ecdsa"
        key.parent.mkdir()
        key.parent.chmod(0o1777)  # As a mounted Secret is.
        subprocess.run(["ssh-keygen", "-q", "-t", "ecdsa", "-N", "", "-f", key], check=True)
        key.with_suffix(".pub").rename(key.with_name("authorized_keys"))
        names = "".join(f"192.0.2.{byte} {name}\n" for name, byte in ADDRESSES.items())
        files = {
            "/etc/hosts": f"127.0.0.1 localhost\n{names}",
            "/etc/passwd": f"root:x:0:0::{home}:/bin/bash\nsshd:x:99:99::/run/sshd:/bin/false\n",
        }
        self._enclosure = self.enter_context(Enclosure(home, files))

    def start(self, name, pod, index=None, **variables):
        (container,) = pod["containers"]
        for entry in container.get("env", []):
            text = str(index) if "valueFrom" in entry else entry["value"]
            variables[entry["name"]] = expand(text, variables)
        known = {"HOME": str(self.home), **variables}
        words = [expand(word, known) for word in container["command"] + container.get("args", [])]
        hostname = name.partition(".")[0]
        attach = ["unshare", "--net", "--uts", "sh", "-c", ATTACH, "-", ADDRESSES[name], hostname]
        scratch = self.home / hostname
        scratch.mkdir()
        command = [*self._enclosure.enter(self.home), *attach, *words]
        return self.enter_context(Launch(command, env={"TMPDIR": scratch, **known}))

    def start_launcher(self, job):
        slots = job["spec"]["slotsPerWorker"]
        hostfile = write(self.home / "hostfile", "".join(f"{w} slots={slots}\n" for w in WORKERS))
        return self.start(
            "job-launcher.job",
            pod_of(job, "Launcher"),
            OMPI_MCA_orte_default_hostfile=str(hostfile),
            OMPI_MCA_orte_keep_fqdn_hostnames="true",
            OMPI_MCA_plm_rsh_args="-o ConnectionAttempts=10",
            OMPI_MCA_orte_set_default_slots=str(slots),
        )

    def start_workers(self, job):
        return [self.start(name, pod_of(job, "Worker"), GREETING="a 'b'") for name in WORKERS]


def delete(pod):
    """Kubernetes signals only the first process, which is under nsenter and unshare."""
    (unshare,) = psutil.Process(pod.process.pid).children()
    (first,) = unshare.children()
    first.send_signal(signal.SIGTERM)


@pytest.fixture
def cluster(tmp_path):
    if not os.path.exists("/usr/sbin/sshd"):
        pytest.skip("needs the package openssh-server")
    with Cluster(tmp_path) as made:
        yield made


@pytest.mark.parametrize("mode, batch", [("split", 8), ("replicate", 4)])
def test_mpijob_trains_as_a_plain_run(cluster, tmp_path, mode, batch):
    workdir = tmp_path / "work $(HOME)"
    workdir.mkdir()
    options = ["--hosts=2", f"--mode={mode}", f"--workdir={workdir}", "--max-restarts=1"]
    (job,) = manifests(*options, "--shares=equal", "--", TRAINER, 6, batch, *AWKWARD)

    launcher = cluster.start_launcher(job)
    time.sleep(0.5)  # It has to wait for them.
    workers = cluster.start_workers(job)
    weights = deploying.plain_weights()
    outcome = launcher.finish().succeeded()

    deploying.assert_trained_as_plain(outcome.stdout + outcome.stderr, weights)
    result = deploying.result(outcome.stdout)
    assert (result["cwd"], result["greeting"]) == (str(workdir), "a 'b'")
    for worker in workers:
        delete(worker)
        assert worker.finish().status == 143


def test_each_python_of_a_wrapper_trains_on_every_pod(cluster, tmp_path):
    options = ["--hosts=2", f"--workdir={tmp_path}", "--shares=equal"]
    (job,) = manifests(*options, "--exec", wrapping.write_whole(tmp_path), 0)

    cluster.start_workers(job)
    outcome = cluster.start_launcher(job).finish().succeeded()

    wrapping.assert_trained_as_plain(tmp_path, outcome.stdout + outcome.stderr)


def test_variables_reach_the_ranks_of_every_pod(cluster, tmp_path):
    (job,) = manifests("--hosts=2", "--slots=2", *deploying.survey(tmp_path / "seen"))

    cluster.start_workers(job)
    cluster.start_launcher(job).finish().succeeded()

    deploying.surveyed(tmp_path / "seen", ranks=4)


@pytest.mark.parametrize("mode, victim", [("split", "launcher"), ("replicate", "first worker")])
def test_deleted_pod_lets_the_job_save(cluster, tmp_path, mode, victim):
    options = ["--hosts=2", f"--mode={mode}", f"--checkpoint-dir={tmp_path}/saved"]
    (job,) = manifests(*options, "--", TRAINER, 10**6, 4)
    launcher, (first_worker, _) = cluster.start_launcher(job), cluster.start_workers(job)
    launcher.wait_for("step 3")
    pod = launcher if victim == "launcher" else first_worker

    started = time.monotonic()
    delete(pod)

    outcome = launcher.finish()
    assert outcome.status == pod.finish().status == 143, outcome.stderr
    assert time.monotonic() - started < 30
    deploying.assert_saved_last_step(tmp_path / "saved", outcome.stdout)


@pytest.mark.skipif(launching.ON_TF1, reason="stack: a TensorFlow 2 program")
def test_tf2_port_trains_from_its_manifest(cluster, tmp_path):
    data = write_synthetic(tmp_path / "data", train_rows=12, test_rows=8)
    program = [RIVALS / "tf2_train.py", "--strategy=multiworker", "--loop=keras"]
    flags = [f"--data_dir={data}", f"--model_dir={tmp_path}/model", "--batch_size=6"]
    _, job = manifests("--kind=multiworker", "--hosts=2", "--", *program, *flags)

    pod = job["spec"]["template"]["spec"]
    workers = [cluster.start(f"job-{index}.job", pod, index=index) for index in range(2)]
    chief, _ = (worker.finish().succeeded() for worker in workers)

    assert re.findall(r"step rows=(\d+) loss=\S+ ranks=(\d+)", chief.stdout) == [("6", "2")] * 2
    assert (tmp_path / "model/final.index").exists()
