"""The files that `shardfit init --prefect` writes: deployments for a config, and what their work pool needs."""

import json
import os
import platform
import shlex
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from importlib.metadata import version
from pathlib import Path
from string import Template
from typing import Any

from shardfit.cli.commands.options import Pool
from shardfit.cli.init import as_yaml, write_new
from shardfit.configs.loading import load_config
from shardfit.configs.schema import Config
from shardfit.configs.sql.query import Query
from shardfit.core.errors import InputError
from shardfit.core.locations import is_local, redacted

_DEPLOYMENTS = "prefect.yaml"
_JOB_TEMPLATE = "kubernetes-job.json"
# NCCL exchanges gradients through /dev/shm, which a container has only 64 MB of.
_SHARED_GIGABYTES = 2
# A cancelled flow needs a moment to give up its lease.
_GRACE_SECONDS = 60
# A machine with a GPU may have to be started first.
_NODE_START_SECONDS = 900
_FINISHED_JOB_SECONDS = 7 * 24 * 3600

Command = Sequence[str]


@dataclass(frozen=True)
class DeploymentFiles:
    """The files that were written, the commands to run next, and what to do before them."""

    files: Sequence[str]
    commands: Sequence[Command]
    note: str


@dataclass(frozen=True)
class _PoolSetup:
    """What differs between the types of work pool."""

    # The text of the build, push and pull steps in prefect.yaml.
    steps: str
    # Where the predict deployment writes.
    into: str = "predictions"
    job_variables: Mapping[str, Any] = field(default_factory=dict)
    # What the flows that train need besides. Batch scoring runs on CPUs.
    for_training: Mapping[str, Any] = field(default_factory=dict)
    note: str = ""
    files: Mapping[str, str] = field(default_factory=dict)
    first_commands: Sequence[Command] = ()
    pool_options: Command = ()


def write_deployments(path: Path, pool: Pool) -> DeploymentFiles:
    """Write prefect.yaml for a config, and any files that its type of work pool needs, into the working directory.

    If one of them is there already, none is written.
    """
    config = load_config(path)
    config_file = os.path.relpath(path.expanduser())
    setup = _SETUPS[pool](config, config_file)
    commands = [
        *setup.first_commands,
        ["prefect", "work-pool", "create", "shardfit", "--type", pool.value, *setup.pool_options],
        ["prefect", "deploy", "--all"],
        ["prefect", "worker", "start", "--pool", "shardfit", "--limit", "3"],
        ["prefect", "deployment", "run", f"retrain/{config.name}"],
    ]
    files = {_DEPLOYMENTS: _deployments(config, config_file, setup, commands), **setup.files}
    fix = "Run this in an empty folder, and copy over what you need"
    for name in files:
        if Path(name).exists():
            raise InputError(f"Cannot write {name}: File exists. {fix}.")
    for name, text in files.items():
        write_new(Path(name), text, fix)
    return DeploymentFiles(list(files), commands, setup.note)


def _deployments(config: Config, config_file: str, setup: _PoolSetup, commands: Sequence[Command]) -> str:
    """Return the text of prefect.yaml."""
    task, settings = next(iter(config.tasks.items()))
    data = _as_parameter(settings.test or settings.train)
    values = {"name": config.name, "config": config_file, "task": task, "data": data, "into": setup.into}
    written = {key: as_yaml(value) for key, value in values.items()}
    for key, text in written.items():
        if "{{" in text:
            raise InputError(f"The {key} {text} holds {{{{, which Prefect would read as a placeholder. Rename it.")
    return _fill_template(
        "deployments.yaml",
        **written,
        commands=textwrap.indent("\n".join(map(shlex.join, commands)), "#   "),
        steps=setup.steps,
        for_training=_job_variables_line({**setup.job_variables, **setup.for_training}),
        for_scoring=_job_variables_line(setup.job_variables),
    )


def _job_variables_line(job_variables: Mapping[str, Any]) -> str:
    """Return a deployment's line of job variables, or nothing if it has none."""
    return f"\n      job_variables: {json.dumps(job_variables)}" if job_variables else ""


def _as_parameter(data: tuple[str, ...] | Query) -> list[str] | dict[str, str]:
    """Write a task's files or query as the `data` of the predict flow, with relative paths and no credentials."""
    if not isinstance(data, Query):
        return [redacted(url) if "://" in url else os.path.relpath(url) for url in data]
    from shardfit.data.sql.connections import without_password

    if data.file:
        return {"sql": data.sql, "url": data.url.replace(str(data.file), os.path.relpath(data.file))}
    return {"sql": data.sql, "url": without_password(data, "url")}


def _for_processes(config: Config, config_file: str) -> _PoolSetup:
    """Set up a pool of plain processes, which needs no image and no further file."""
    return _PoolSetup(_fill_template("process-steps.yaml"))


def _for_docker(config: Config, config_file: str) -> _PoolSetup:
    """Set up a Docker pool, whose training containers get shared memory and any GPUs."""
    container: dict[str, Any] = {"shm_size": f"{_SHARED_GIGABYTES}g"}
    if gpus := _gpu_count(config):
        container["device_requests"] = [{"Count": gpus, "Capabilities": [["gpu"]]}]
    return _in_containers(config, config_file, {"container_create_kwargs": container})


def _for_kubernetes(config: Config, config_file: str) -> _PoolSetup:
    """Set up a Kubernetes pool, with a job template of its own."""
    setup = _in_containers(config, config_file, {"gpus": _gpu_count(config)})
    files = {**setup.files, _JOB_TEMPLATE: json.dumps(_kubernetes_job(), indent=2) + "\n"}
    return replace(setup, files=files, pool_options=["--base-job-template", _JOB_TEMPLATE])


def _in_containers(config: Config, config_file: str, for_training: Mapping[str, Any]) -> _PoolSetup:
    """Return what Docker and Kubernetes share: the image, its files and the place for predictions.

    `for_training` has the Prefect job variables that only the training deployments get. A config with local files or a
    local store is refused.
    """
    _require_remote_places(config, config_file)
    python = ".".join(platform.python_version_tuple()[:2])
    # Without a local suffix such as +cpu, which PyPI does not have.
    pins = " ".join(f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "numpy"))
    # Only these go into the image, so that no data or key is pushed to a registry.
    ignore_rules = ["*", "!wheels", "!**/*.py", f"!{config_file}", "**/.*", "**/site-packages", ""]
    return _PoolSetup(
        steps=_fill_template("container-steps.yaml", image=as_yaml(f"shardfit-{config.name.lower()}")),
        into=f"{config.store.rstrip('/')}/{config.name}-predictions",
        job_variables={"image": "{{ image.image }}"},
        for_training=for_training,
        note=f"Put your registry's address before the image_name in {_DEPLOYMENTS}.",
        files={
            "Dockerfile": _fill_template("Dockerfile.txt", python=python, pins=pins),
            ".dockerignore": "\n".join(ignore_rules),
        },
        first_commands=[["pip", "wheel", "--no-deps", "--wheel-dir", "wheels", "FOLDER_OF_SHARDFIT"]],
    )


def _require_remote_places(config: Config, config_file: str) -> None:
    """Refuse local files and stores, since a container sees none and loses its own disk."""
    if config_file.startswith(os.pardir):
        raise InputError(f"{config_file} is outside this folder, which the image is built from. Run this beside it.")
    places = [("store", config.store)]
    for name, task in config.tasks.items():
        for split, urls in task.files().items():
            places += [(f"tasks.{name}.{split}", url) for url in urls]
    for key, place in places:
        if is_local(place):
            raise InputError(f"{key} is {place}, which a container cannot see. Use a bucket, such as s3://models/a.")
    if redacted(config.store) != config.store:
        raise InputError("store has a credential in its URL, which would go into the image. Use `credentials`.")


def _gpu_count(config: Config) -> int:
    """Count the GPUs that the flow's own container needs: none if its workers are elsewhere."""
    if config.compute.device != "cuda" or config.compute.is_remote:
        return 0
    return config.compute.workers or 1


def _kubernetes_job() -> dict[str, Any]:
    """Build a work pool's base job template. Prefect's own has no place for a GPU or a volume."""
    container = {
        "name": "prefect-job",
        "image": "{{ image }}",
        "args": "{{ command }}",
        "env": "{{ env }}",
        "resources": {
            "limits": {"nvidia.com/gpu": "{{ gpus }}"},
            "requests": {"cpu": "{{ cpu_request }}", "memory": "{{ memory_request }}"},
        },
        "volumeMounts": [{"name": "shared-memory", "mountPath": "/dev/shm"}],
    }
    pod = {
        "parallelism": 1,
        "completions": 1,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": _GRACE_SECONDS,
        "serviceAccountName": "{{ service_account_name }}",
        "containers": [container],
        "volumes": [{"name": "shared-memory", "emptyDir": {"medium": "Memory", "sizeLimit": f"{_SHARED_GIGABYTES}Gi"}}],
    }
    manifest = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {
            "generateName": "{{ name }}-",
            "namespace": "{{ namespace }}",
            "labels": "{{ labels }}",
            "annotations": {},
        },
        # With no retries of its own, Prefect reschedules a run whose pod is evicted.
        "spec": {"backoffLimit": 0, "ttlSecondsAfterFinished": _FINISHED_JOB_SECONDS, "template": {"spec": pod}},
    }
    variables: dict[str, Any] = {
        "name": {"type": "string"},
        "command": {"type": "string"},
        "namespace": {"type": "string", "default": "default"},
        "env": {"type": "object", "default": {}},
        "labels": {"type": "object", "default": {}},
    }
    job = {"job_manifest": manifest, "pod_watch_timeout_seconds": _NODE_START_SECONDS}
    # These variables are also keys of the job, each as its placeholder {{ name }}.
    job |= {name: f"{{{{ {name} }}}}" for name in variables}
    variables |= {
        "image": {"type": "string"},
        "gpus": {"type": "integer", "default": 0},
        "cpu_request": {"type": "string", "default": "2"},
        "memory_request": {"type": "string", "default": "4Gi"},
        "service_account_name": {"type": "string"},
    }
    return {"job_configuration": job, "variables": {"type": "object", "properties": variables}}


def _fill_template(template: str, **values: str) -> str:
    """Read a file of the templates folder, and fill in its values."""
    return Template(resources.files(__package__).joinpath("templates", template).read_text("utf-8")).substitute(values)


_SETUPS: dict[Pool, Callable[[Config, str], _PoolSetup]] = {
    Pool.PROCESS: _for_processes,
    Pool.DOCKER: _for_docker,
    Pool.KUBERNETES: _for_kubernetes,
}
