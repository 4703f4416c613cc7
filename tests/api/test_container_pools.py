"""What `init --prefect --pool` writes, as Prefect's Docker and Kubernetes workers read it."""

import asyncio
import json
import uuid
from pathlib import Path

import pytest
from docker.types import HostConfig
from prefect.client.schemas import FlowRun
from prefect.deployments.steps.core import _get_function_for_step
from prefect_docker.worker import DockerWorker
from prefect_kubernetes.worker import KubernetesWorker
from ruamel.yaml import YAML
from samples import write_config

JOB = {
    "name": "Income",
    "store": "s3://models/shardfit",
    "tasks": {"main": {"type": "classification", "train": "s3://data/*.csv", "target": "label"}},
    "compute": {"device": "cuda", "workers": 2},
}


def written_for(cli, pool, job=JOB):
    status, _, messages = cli("init", write_config(job, Path("job.yaml")), "--prefect", "--pool", pool)
    assert status == 0, messages
    return YAML(typ="safe").load(Path("prefect.yaml"))


def job_of(worker, template, deployment):
    variables = deployment["work_pool"]["job_variables"] | {"image": "shardfit-income:1"}
    assert variables.keys() <= template["variables"]["properties"].keys()
    job = asyncio.run(worker.job_configuration.from_template_and_values(template, variables))
    job.prepare_for_flow_run(FlowRun(flow_id=uuid.uuid4(), name="night"))
    return job


def test_a_docker_container_gets_gpus_and_shared_memory(cli):
    written = written_for(cli, "docker")
    *training, scoring = written["deployments"]
    assert not job_of(DockerWorker, DockerWorker.get_default_base_job_template(), scoring).container_create_kwargs
    for deployment in training:
        job = job_of(DockerWorker, DockerWorker.get_default_base_job_template(), deployment)
        host = HostConfig("1.44", **job.container_create_kwargs)
        assert host["ShmSize"] == 2 * 2**30
        assert [(each["Count"], each["Capabilities"]) for each in host["DeviceRequests"]] == [(2, [["gpu"]])]
    assert scoring["parameters"]["into"] == "s3://models/shardfit/Income-predictions"
    for step in written["build"] + written["push"] + written["pull"]:
        assert callable(_get_function_for_step(*step))
    assert "!job.yaml" in Path(".dockerignore").read_text().splitlines()


def test_a_kubernetes_job_gets_them_too_and_is_rescheduled_after_an_eviction(cli):
    deployment = written_for(cli, "kubernetes")["deployments"][0]
    manifest = job_of(KubernetesWorker, json.loads(Path("kubernetes-job.json").read_text()), deployment).job_manifest
    (container,) = manifest["spec"]["template"]["spec"]["containers"]
    assert "{{" not in json.dumps(manifest)
    assert container["image"] == "shardfit-income:1"
    assert container["args"] == ["prefect", "flow-run", "execute"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 2}
    assert container["volumeMounts"][0]["mountPath"] == "/dev/shm"
    assert {"name": "PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR", "value": "reschedule"} in container["env"]


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"store": "runs"}, "store is"),
        ({"tasks": {"main": JOB["tasks"]["main"] | {"train": "a.csv"}}}, "main.train is"),
    ],
)
def test_a_place_that_no_container_can_see_is_refused(cli, change, key):
    status, _, messages = cli("init", write_config(JOB | change, Path("job.yaml")), "--prefect", "--pool", "docker")
    assert status == 2
    assert key in messages
    assert not Path("prefect.yaml").exists()
