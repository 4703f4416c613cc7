import json
import os
import shutil
import subprocess
import sys
import zipfile
from contextlib import chdir, contextmanager, nullcontext
from pathlib import Path

import pandas as pd
import pytest
from prefect import get_client
from prefect.concurrency import _leases
from prefect.flow_engine import run_flow
from prefect.flows import load_flow_from_entrypoint
from prefect.states import Pending
from prefect_api import artifacts_of, flow_runs, request, search
from samples import after_round, log_entries, shapes, shapes_job, write, write_config
from servers import Processes, eventually

import shardfit
from shardfit.storage.registry.registry import Registry

ROOT = Path(__file__).parents[2]
FOLDERS = (
    "api",
    "configs",
    "core",
    "data",
    "flows",
    "kinds",
    "learning",
    "promotion",
    "reports",
    "serving",
    "storage",
    "tasks",
)
FLOWS = ("train", "retrain", "predict")
ALL_ON_A_WORKER = pytest.param(FLOWS, id="all on a worker", marks=pytest.mark.thorough)
QUICK = ["training={max_epochs: 3, batch_size: 16}", "compute.device=cpu"]


class Shell:
    """A user's terminal in a project folder, with PREFECT_API_URL set."""

    def __init__(self, folder, api, **environment):
        self.folder, self.api = folder, api
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment |= {"PREFECT_API_URL": api, "PATH": path, "PREFECT_WORKER_QUERY_SECONDS": "0.5"}
        self._options = {"cwd": folder, "env": os.environ | environment, "stdin": subprocess.DEVNULL}

    def __call__(self, *command):
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, **self._options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    @contextmanager
    def worker(self):
        """It is started elsewhere, and must find the project by itself."""
        command = ["prefect", "worker", "start", "--pool", "shardfit", "--install-policy", "never"]
        with subprocess.Popen(command, **self._options | {"cwd": self.folder.parent}) as worker:
            try:
                yield
            finally:
                # It turns SIGTERM into SIGINT, which a suite that runs in the background ignores.
                worker.kill()

    def run_deployment(self, flow, name, **parameters):
        def ended():
            return flow_runs(self.api, name, "COMPLETED", "FAILED", "CRASHED")

        before = len(ended())
        self("prefect", "deployment", "run", f"{flow}/{name}", "--params", json.dumps(parameters))
        assert eventually(lambda: len(ended()) > before, 300, pause=0.5)
        return self._artifacts_of(ended()[-1])

    def run_here(self, flow, name, **parameters):
        """As a worker would, but without the processes that it starts for each run."""
        with get_client(sync_client=True) as client, chdir(self.folder):
            deployment = client.read_deployment_by_name(f"{flow}/{name}")
            run = client.create_flow_run_from_deployment(deployment.id, parameters=parameters)
            run.state = client.set_flow_run_state(run.id, Pending()).state
            run_flow(load_flow_from_entrypoint(deployment.entrypoint), run)
        return self._artifacts_of(request("GET", self.api, f"flow_runs/{run.id}").json())

    def _artifacts_of(self, run):
        assert run["state_type"] == "COMPLETED", run["state"]["message"]
        return artifacts_of(self.api, run)


@pytest.fixture(scope="module")
def api(prefect_url, tmp_path_factory):
    Shell(tmp_path_factory.mktemp("pool"), prefect_url)("prefect", "work-pool", "create", "shardfit", "-t", "process")
    return prefect_url


@pytest.fixture
def installed_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", "examples"))
    needed = [path.relative_to(source) for path in source.rglob("*.*")]
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-c", "from setuptools.build_meta import build_wheel; build_wheel('dist')"]
    subprocess.run(build, cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    # The editable install would stand in for whatever the wheel lacks.
    assert [path for path in needed if not (site / "shardfit" / str(path).removeprefix("api/")).exists()] == []
    return site


def run_each_deployment(shell, name, overrides, on_a_worker):
    def run(flow):
        if flow in on_a_worker:
            return shell.run_deployment(flow, name, overrides=overrides)
        return shell.run_here(flow, name, overrides=[*overrides, "compute.engine=inline"])

    shell("prefect", "deploy", "--all")
    with shell.worker() if on_a_worker else nullcontext():
        trained, retrained, predicted = map(run, FLOWS)
    assert trained[f"{name}-progress"] == predicted[f"{name}-progress"] == 100
    assert json.loads(trained[f"{name}-metrics"])[0]["accuracy"] > 0.6
    assert "Promoted: version 1 is the champion" in retrained[f"{name}-decision"]
    assert "scored with version 1" in predicted[f"{name}-predictions"]


@pytest.mark.parametrize("on_a_worker", [pytest.param((), id="here"), ALL_ON_A_WORKER])
@pytest.mark.thorough
def test_the_repositorys_deployments(api, tmp_path, cli, on_a_worker):
    shutil.copytree(ROOT / "configs" / "examples", tmp_path / "configs" / "examples", ignore=lambda *_: ["runs"])
    cli("init", "configs/examples/classification.yaml", "--prefect")
    assert (tmp_path / "prefect.yaml").read_text() == (ROOT / "prefect.yaml").read_text()

    run_each_deployment(Shell(tmp_path, api), "flats-sold", [*QUICK, "compute.engine=inline"], on_a_worker)
    assert len(pd.read_csv(tmp_path / "predictions" / "flats.csv").prediction) == 300
    for deployment in search(api, "deployments", deployments={"name": {"any_": ["flats-sold"]}}):
        form = deployment["parameter_openapi_schema"]["properties"]
        assert form["overrides"]["type"] == "array" and all(field["description"] for field in form.values())
        assert bool(deployment["global_concurrency_limit"]) == deployment["entrypoint"].endswith("predict")


@pytest.mark.parametrize("on_a_worker", [pytest.param(("train",), id="train on a worker"), ALL_ON_A_WORKER])
def test_a_users_own_project_with_the_wheel(api, installed_wheel, tmp_path, on_a_worker):
    folder = tmp_path / "my project"
    for own in ("flows", "tasks"):
        (folder / own).mkdir(parents=True)
        (folder / own / "__init__.py").write_text("raise RuntimeError('this is not shardfit')")
    write(shapes().drop(columns="price"), folder / "shapes.csv")
    shell = Shell(folder, api, PYTHONPATH=f"{installed_wheel}{os.pathsep}{os.environ['PYTHONPATH']}")
    assert shell("python", "-c", "import shardfit; print(shardfit.__file__)").startswith(str(installed_wheel))
    shell("python", "-m", "shardfit", "init", "shapes.csv", "--target", "label", "--prefect")

    run_each_deployment(shell, "shapes", [*QUICK, "compute.workers=1"], on_a_worker)
    assert list(folder.glob("runs/shapes/runs/*/report.html"))
    names = [run["name"] for run in search(api, "task_runs", deployments={"name": {"any_": ["shapes"]}})]
    assert "train epoch 1, round 1, shard 1" in names


def test_a_run_outlives_a_slot_that_the_server_has_forgotten(prefect_url, tmp_path, monkeypatch, caplog):
    """A restart loses the slot's lease in the same way. Prefect would find out at a renewal, minutes later."""
    monkeypatch.setattr(_leases, "_RENEWAL_FRACTION", 0.0005)
    monkeypatch.setattr(_leases, "_RENEWAL_MAX_ATTEMPTS", 1)
    with get_client(sync_client=True) as client:
        deployment = client.create_deployment(client.create_flow(shardfit.train), "limited", concurrency_limit=1)
        run = client.create_flow_run_from_deployment(deployment)
        run.state = client.set_flow_run_state(run.id, Pending()).state

    def forget():
        lease = {"lease_id": str(run.state.state_details.deployment_concurrency_lease_id)}
        request("POST", prefect_url, "v2/concurrency_limits/decrement-with-lease", lease)
        assert eventually(lambda: "lease renewal failed" in caplog.text)

    with after_round(1, forget):
        result = run_flow(shardfit.train, run, {"config": shapes_job(tmp_path)})
    assert "Execution will continue" in caplog.text
    assert result.epochs == 2 and flow_runs(prefect_url, "limited", "COMPLETED")


@pytest.mark.thorough
def test_a_run_that_kubernetes_evicts_is_rescheduled_and_resumes(api, trap, tmp_path):
    """Prefect's Kubernetes worker runs this command in the pod, with this variable."""
    job = shapes_job(tmp_path) | {"name": "evicted", "model": trap.model, "compute": {"workers": 1, "device": "cpu"}}
    job["training"] = {"max_epochs": 4}
    clean = shardfit.retrain(job, ["compute={engine: inline, device: cpu}", f"store={tmp_path / 'clean'}"])
    clean_steps = trap.steps
    shell = Shell(tmp_path, api)
    shell("python", "-m", "shardfit", "init", write_config(job, tmp_path / "job.yaml"), "--prefect")
    shell("prefect", "deploy", "--all")
    with get_client(sync_client=True) as client:
        run = client.create_flow_run_from_deployment(client.read_deployment_by_name("retrain/evicted").id)
        command = [sys.executable, "-m", "prefect", "flow-run", "execute", run.id]
        variables = {"PREFECT_API_URL": api, "PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR": "reschedule"}

        trap.slow_down(0.3)
        client.set_flow_run_state(run.id, Pending())
        with Processes(tmp_path) as pod:
            first = pod.start("pod", *command, **variables)
            assert eventually(lambda: len(log_entries(job["store"], "epoch")) >= 2, 180), pod.log_of("pod")
            first.terminate()
            assert first.wait(60) == 0
        assert client.read_flow_run(run.id).state.is_scheduled()

        trap.slow_down(0)
        evicted_steps = trap.steps
        client.set_flow_run_state(run.id, Pending())
        with Processes(tmp_path) as pod:
            assert pod.start("pod", *command, **variables).wait(180) == 0
        assert client.read_flow_run(run.id).state.is_completed(), pod.log_of("pod")
    assert trap.steps - evicted_steps < clean_steps
    (night,) = Registry(shardfit.load_config(job)).nights
    assert night.weights_sha256 == clean.weights_sha256
