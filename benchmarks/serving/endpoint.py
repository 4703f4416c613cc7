"""One-row requests on telco: `shardfit endpoint` beside `mlflow models serve`, on the same model. It needs wrk."""

import argparse
import http.client
import itertools
import json
import os
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

os.environ.update(DO_NOT_TRACK="1", PREFECT_LOGGING_LEVEL="CRITICAL", MLFLOW_DISABLE_TELEMETRY="true")

import pandas as pd
import psutil

import shardfit
from shardfit.reports.trackers import import_mlflow

CLIENTS = 32
# Each request has the next row, so that no cache of values is flattered.
WRK_SCRIPT = """
local bodies, at = {}, 0
for line in io.lines("%s") do bodies[#bodies + 1] = line end
request = function()
  at = at %% #bodies + 1
  return wrk.format("POST", nil, {["Content-Type"] = "application/json"}, bodies[at])
end
"""


def trained(table: pd.DataFrame, folder: Path, epochs: int) -> tuple[Path, str]:
    """The config, and the folder of its champion in MLflow."""
    table.to_csv(folder / "telco.csv", index=False)
    config = folder / "telco.json"
    uri = str(folder / "mlruns")
    settings = {
        "name": "telco",
        "tasks": {"churn": {"type": "classification", "train": "telco.csv", "target": "Churn"}},
        "training": {"max_epochs": epochs},
        "compute": {"engine": "inline"},
        "tracking": {"mlflow": uri, "report": False},
    }
    config.write_text(json.dumps(settings))
    shardfit.retrain(config)
    return config, import_mlflow().MlflowClient(uri).get_model_version_by_alias("telco", "champion").source


@contextmanager
def running(command: list[str], ready: str, log: Path) -> Iterator[tuple[int, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # MLflow starts the first uvicorn on the PATH.
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment.pop("SHARDFIT_TOKEN", None)
    with log.open("w") as output:
        command = [sys.executable, "-m", *command, "--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True)
    try:
        while not answers(port, ready):
            if process.poll() is not None:
                raise SystemExit(log.read_text())
            time.sleep(0.2)
        yield port, psutil.Process(process.pid)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def answers(port: int, path: str) -> bool:
    with suppress(ConnectionError):
        (connection := http.client.HTTPConnection("127.0.0.1", port)).request("GET", path)
        return connection.getresponse().status == 200
    return False


def cpu_seconds(process: psutil.Process) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children(recursive=True)))


def one_client(port: int, path: str, bodies: list[str]) -> tuple[list[float], list[dict]]:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    seconds = []
    predictions = []
    for body in bodies:
        started = time.perf_counter()
        connection.request("POST", path, body.encode(), {"Content-Type": "application/json"})
        answer = (response := connection.getresponse()).read()
        seconds.append(time.perf_counter() - started)
        if response.status != 200:
            raise SystemExit(f"{path} answered {response.status}: {answer!r}")
        predictions += json.loads(answer)["predictions"]
    return seconds, predictions


def many_clients(url: str, bodies: list[str], folder: Path, seconds: int) -> tuple[int, float, str]:
    """How many requests were answered, how many a second, and their median latency."""
    (folder / "bodies.jsonl").write_text("\n".join(bodies))
    (folder / "wrk.lua").write_text(WRK_SCRIPT % (folder / "bodies.jsonl"))
    command = ["wrk", "-t1", f"-c{CLIENTS}", f"-d{seconds}s", "--timeout=30s", "--latency", f"-s{folder}/wrk.lua", url]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    if "Non-2xx" in report or "Socket errors" in report:
        raise SystemExit(report)
    count, rate, median = (
        re.search(each, report)[1] for each in (r"(\d+) requests in", r"Requests/sec: +(\S+)", r"50% +(\S+)")
    )
    return int(count), float(rate), median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder with tables/telco.csv.gz.")
    parser.add_argument("--requests", type=int, default=1000, help="From one client.")
    parser.add_argument("--seconds", type=int, default=15, help=f"With {CLIENTS} clients.")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    table = pd.read_csv(options.data / "tables" / "telco.csv.gz", na_values=" ")
    rows = json.loads(table.drop(columns="Churn").to_json(orient="records"))
    asked = list(itertools.islice(itertools.cycle(rows), options.requests))
    with tempfile.TemporaryDirectory() as scratch:
        config, logged = trained(table, folder := Path(scratch), options.epochs)
        (model := shardfit.load(config)).predict(rows[-1])
        started = time.process_time()
        right = [model.predict(row) for row in asked]
        print(f"Model.predict: {1000 * (time.process_time() - started) / len(asked):.2f} ms of CPU a row\n")
        mlflow = ["mlflow", "models", "serve", "-m", logged, "--env-manager", "local"]
        servers = {
            "shardfit endpoint": (["shardfit", "endpoint", str(config)], "/ready", "/predict", "rows"),
            "mlflow models serve": (mlflow, "/ping", "/invocations", "dataframe_records"),
        }
        print(f"| server | median, 1 client | 99th percentile | requests/s, {CLIENTS} clients | median | CPU each |")
        print("|---|---|---|---|---|---|")
        for name, (command, ready, path, key) in servers.items():
            bodies = [json.dumps({key: [row]}) for row in rows]
            with running(command, ready, folder / "server.log") as (port, process):
                one_client(port, path, bodies[-20:])
                seconds, predictions = one_client(port, path, [json.dumps({key: [row]}) for row in asked])
                if predictions != right:
                    raise SystemExit(f"{name} answers otherwise than Model.predict.")
                before = cpu_seconds(process)
                count, rate, median = many_clients(f"http://127.0.0.1:{port}{path}", bodies, folder, options.seconds)
                cpu = (cpu_seconds(process) - before) / count
            alone = " | ".join(f"{1000 * statistics.quantiles(seconds, n=100)[at]:.1f} ms" for at in (49, 98))
            print(f"| `{name}` | {alone} | {rate:,.0f} | {median} | {1000 * cpu:.2f} ms |")


if __name__ == "__main__":
    main()
