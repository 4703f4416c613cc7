import gc
import logging
import os
import runpy
import shutil
import socket
import sys
import tempfile
import uuid
from pathlib import Path

import certifi
import pytest
from databases import Database, running_mariadb, running_postgres, sqlite_at
from faulty_s3 import Proxy
from hypothesis import settings
from servers import Processes, free_port
from trap import Trap

_STARTUP = Path(__file__).with_name("support") / "startup"
runpy.run_path(str(_STARTUP / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))

# Prefect reads these on import. They keep the suite on loopback and out of the user's own Prefect home.
_PREFECT_HOME = tempfile.TemporaryDirectory(prefix="shardfit-tests-")
# Each of Prefect's clients loads all certificates, even for plain HTTP, and a flow makes several clients.
_ONE_CERTIFICATE = Path(_PREFECT_HOME.name, "certificate.pem")
_ONE_CERTIFICATE.write_text("".join(certifi.contents().partition("-----END CERTIFICATE-----")[:2]))
for _name in [name for name in os.environ if name.startswith(("PREFECT_", "AWS_", "PG", "MYSQL_"))]:
    del os.environ[_name]
os.environ.update(
    DO_NOT_TRACK="1",
    PREFECT_HOME=_PREFECT_HOME.name,
    PREFECT_API_SSL_CERT_FILE=str(_ONE_CERTIFICATE),
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    # What no test reads would take more CPU on the server than the tests do.
    PREFECT_SERVER_REGISTER_BLOCKS_ON_START="false",
    PREFECT_SERVER_SERVICES_EVENT_PERSISTER_ENABLED="false",
    PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED="false",
    PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE="500",
    XDG_CACHE_HOME=f"{_PREFECT_HOME.name}/cache",
    HF_HUB_OFFLINE="1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing-secret",
    # botocore would otherwise absorb most errors before shardfit saw them.
    AWS_MAX_ATTEMPTS="1",
)
# The proxy may start minutes later, so its port is held until then.
_S3_SOCKET = socket.socket()
_S3_SOCKET.bind(("127.0.0.1", 0))
_S3_PORT = _S3_SOCKET.getsockname()[1]
# Set before any worker starts, so that workers inherit it.
os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{_S3_PORT}"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    # The longest files go first, so that the test processes end at about the same time.
    longest = (
        "serve same_weights through_time broken_history module_examples deployments stopping module_versions export "
        "fair_gate cli doc_examples two_nights module_nights module_training tune lost_workers cluster s3 "
        "lease saved_forms"
    )
    places = {f"test_{name}.py": place for place, name in enumerate(longest.split())}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


def pytest_collection_finish():
    # Hypothesis and Python would search all that the imports made at every full collection.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _without_waiting_for_the_disk():
    """Only a power cut would show the difference. The processes that tests start do wait."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture(scope="session")
def unrecorded(shardfit_server):
    with pytest.MonkeyPatch.context() as patch:
        _record_less(patch)
        yield patch


def _record_less(patch):
    # It adds a filter of its own, which must outlast the patch.
    import shardfit.flows.runtime.hosting  # noqa: F401

    tasks = logging.getLogger("prefect.task_runs")
    patch.setattr("prefect.task_engine.emit_task_run_state_change_event", lambda *_, **__: None)
    patch.setattr("prefect.logging.handlers.APILogHandler.emit", lambda *_: None)
    patch.setattr(tasks, "filters", [lambda record: record.levelno > logging.INFO, *tasks.filters])


@pytest.fixture(scope="session")
def prefect_url(shardfit_server, unrecorded):
    """The one Prefect server of the suite. Task runs and logs are slow, so it gets them only with `recorded_tasks`."""
    return shardfit_server


@pytest.fixture
def recorded_tasks(prefect_url, unrecorded):
    unrecorded.undo()
    yield
    _record_less(unrecorded)


@pytest.fixture(scope="session")
def cluster():
    """Two real worker processes, shared by the suite."""
    from local_workers import two_workers

    with two_workers("cpu") as started:
        yield started


@pytest.fixture(scope="session")
def train(prefect_url):
    """Runs the train flow on settings and overrides. What it announced is left in `train.events`."""
    import shardfit
    from shardfit.flows.runtime.progress import listening

    def run(settings, *overrides):
        run.events = []
        with listening(run.events.append):
            return shardfit.train(shardfit.load_config(settings, overrides))

    return run


@pytest.fixture
def cli(prefect_url, monkeypatch, capsys, tmp_path):
    """Runs the command in this process, and returns its exit status, output and messages."""
    from shardfit.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["shardfit", *map(str, arguments)])
        monkeypatch.setattr(os, "environ", os.environ.copy())
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """A tiny BERT that sees 12 pieces at most, and splits some words."""
    import torch
    import transformers
    from corpus import CITIES, DAYS, VERBS

    folder = tmp_path_factory.mktemp("bert")
    others = ["from", "to", "via", "flight", "train", "seat", "##s"]
    words = [*VERBS, *DAYS, *" ".join(CITIES).lower().split(), *others]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    (folder / "vocab.txt").write_text("\n".join(vocabulary))
    transformers.BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(0)
    transformers.BertModel(
        transformers.BertConfig(vocab_size=len(vocabulary), max_position_embeddings=16, **sizes)
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium, which can resolve no host but this one."""
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the PATH")
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """moto, behind a proxy that can make requests go wrong."""
    port = free_port()
    _S3_SOCKET.close()
    with Processes(tmp_path_factory.mktemp("s3")) as processes, Proxy(_S3_PORT, port) as proxy:
        processes.moto(port)
        yield proxy
        proxy.shutdown()


@pytest.fixture
def proxy(s3_server):
    s3_server.seen.clear()
    yield s3_server
    s3_server.rules.clear()


@pytest.fixture
def bucket(s3_server):
    import fsspec

    name = uuid.uuid4().hex
    fsspec.filesystem("s3").mkdir(name)
    return f"s3://{name}"


@pytest.fixture(scope="session")
def postgres_server():
    with running_postgres() as server:
        yield server


@pytest.fixture
def postgres(postgres_server, monkeypatch):
    """An empty database on a real PostgreSQL, whose password is in PGPASSWORD."""
    monkeypatch.setenv("PGPASSWORD", postgres_server.password)
    return postgres_server.new_database()


@pytest.fixture(scope="session")
def mariadb_server():
    with running_mariadb() as server:
        yield server


@pytest.fixture
def mariadb(mariadb_server, monkeypatch):
    """An empty database on a real MariaDB, whose password is in MYSQL_PWD."""
    monkeypatch.setenv("MYSQL_PWD", mariadb_server.password)
    return mariadb_server.new_database()


@pytest.fixture
def duckdb(tmp_path):
    return Database(f"duckdb:///{tmp_path}/shop.duckdb")


@pytest.fixture(params=["postgres", "mariadb", "duckdb", "sqlite"])
def any_database(request, tmp_path):
    return sqlite_at(tmp_path / "shop.db") if request.param == "sqlite" else request.getfixturevalue(request.param)


@pytest.fixture
def trap(tmp_path):
    trap = Trap(tmp_path / "trap")
    yield trap
    trap.let_go()
