"""Pods with a `TF_CONFIG` each, for a TensorFlow 2 program with `MultiWorkerMirroredStrategy`.

An Indexed Job and a headless Service give the pods known names, so no operator is needed.
"""

import json
from typing import List

from din_parallel.deploy import pods
from din_parallel.deploy.pods import Manifest, Needs
from din_parallel.deploy.submission import Submission
from din_parallel.errors import UsageError

PORT = 2222


def manifests(submission: Submission, needs: Needs) -> List[Manifest]:
    for option in submission.run_options:
        raise UsageError(
            f"{option.partition('=')[0]} is for scripts that din-parallel runs. With --kind "
            "multiworker the program runs by itself."
        )
    # The strategy uses all of a worker's GPUs, but counts its cores as one device.
    workers = submission.hosts * (1 if needs.gpus else submission.slots)
    name = submission.name
    pod = {"subdomain": name, **pods.training_pod(_container(submission, needs, workers), needs)}
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {"job-name": name},
        "ports": [{"name": "grpc", "port": PORT}],
    }
    job = pods.indexed_job(name, workers, pod, backoffLimit=0)  # A worker cannot rejoin the others.
    return [pods.manifest("v1", "Service", name, service), job]


def _container(submission: Submission, needs: Needs, workers: int) -> Manifest:
    name, job = submission.name, submission.job
    cluster = json.dumps({"worker": [f"{name}-{index}.{name}:{PORT}" for index in range(workers)]})
    config = f'{{"cluster": {cluster}, "task": {{"type": "worker", "index": $(WORKER_INDEX)}}}}'
    return {
        "name": "worker",
        "image": submission.required_image(),
        "command": ["python", "--"],
        "args": pods.literal([job.script, *job.arguments]),
        "env": [
            *pods.environment(needs),
            pods.index_variable("WORKER_INDEX"),
            {"name": "TF_CONFIG", "value": config},
        ],
        "ports": [{"containerPort": PORT}],
    }
