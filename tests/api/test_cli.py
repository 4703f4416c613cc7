import io
import json
import os
import pty
import re
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from samples import settings_for, shapes, shapes_job, write, write_config

import shardfit

NEW = shapes(50, seed=1)


def run_process(*arguments, python=(), api_url=None, **options):
    command = [sys.executable, *python, "-m", "shardfit", *map(str, arguments)]
    environment = os.environ | ({"PREFECT_API_URL": api_url} if api_url else {})
    return subprocess.run(command, capture_output=True, text=True, env=environment, **options)


def imported_by(*arguments):
    done = run_process(*arguments, python=["-X", "importtime"])
    return done.returncode, set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))


@pytest.fixture(scope="module")
def model(train, tmp_path_factory):
    return train(shapes_job(tmp_path_factory.mktemp("cli")), "training.optimizer.lr=0.01").model


def test_help_imports_nothing_heavy():
    status, modules = imported_by("train", "--help")
    assert status == 0 and "typer" in modules
    assert not modules & {"torch", "prefect", "distributed", "pandas", "pyarrow"}


def test_a_bad_header_is_refused_before_the_heavy_imports(tmp_path):
    status, modules = imported_by("train", write_config(shapes_job(tmp_path, target="nope"), tmp_path / "job.yaml"))
    assert status == 2 and not modules & {"torch", "prefect", "distributed"}


def test_predict_imports_neither_prefect_nor_dask(model, tmp_path):
    status, modules = imported_by("predict", model, write(NEW, tmp_path / "new.csv"))
    assert status == 0 and "torch" in modules and not modules & {"prefect", "dask", "distributed"}


@pytest.mark.thorough
def test_demo_prints_one_json_object_and_no_chatter(prefect_url, tmp_path):
    done = run_process("demo", "--json", "--set", "training.max_epochs=6", api_url=prefect_url, cwd=tmp_path)
    result = json.loads(done.stdout)
    assert result.keys() >= {"run", "model", "epochs", "weights_sha256", "rows", "rows_per_second", "metrics"}
    assert result["metrics"]["digit"]["test"]["accuracy"] > 0.9
    refit = ["Refitting", "Preparing", "Starting", *["epoch"] * result["best_epoch"]]
    words = [line.split()[0] for line in done.stderr.splitlines()]
    assert words == ["Preparing", "digit:", "Starting", *["epoch"] * 6, *refit]


def test_a_terminal_gets_a_progress_bar_and_a_closing_table(prefect_url, tmp_path):
    config = write_config(shapes_job(tmp_path), tmp_path / "job.yaml")
    environment = os.environ | {"PREFECT_API_URL": prefect_url, "TERM": "xterm", "COLUMNS": "120"}
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "shardfit", "train", config]
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment, cwd=tmp_path) as process:
        screen = b""
        while b"epoch-000" not in screen and b"error" not in screen.lower():
            screen += os.read(reader, 1 << 16)
    os.close(reader)
    os.close(terminal)
    text = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", screen.decode(errors="ignore"))
    assert process.returncode == 0
    assert re.search(r"epoch 2/2 ━+ loss [\d.]+ .*[\d,]+ rows/s \d\d:\d\d", text)
    assert re.search(r"accuracy +f1 +precision +recall +auc", text) and "Model:   store/sample/runs/" in text


@pytest.mark.thorough
def test_a_script_needs_no_main_guard_and_no_server(tmp_path):
    job = shapes_job(tmp_path) | {"compute": {"workers": 1, "device": "cpu"}}
    (tmp_path / "script.py").write_text(f"import shardfit\nprint('started')\nprint(shardfit.train({job!r}).epochs)")
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, cwd=tmp_path, timeout=180)
    assert (done.returncode, done.stdout) == (0, "started\n2\n")
    assert "epoch 2/2" in done.stderr and "Traceback" not in done.stderr


def test_a_fault_deep_in_a_file_is_one_message(prefect_url, tmp_path):
    job = shapes_job(tmp_path)
    with (tmp_path / "train.csv").open("a") as file:
        file.write("1,2")
    done = run_process("train", write_config(job, tmp_path / "job.yaml"), "--json", api_url=prefect_url)
    assert (done.returncode, done.stdout) == (2, "")
    assert re.fullmatch(r"Preparing the data\nerror: \S+train.csv stops within line 402.*\n", done.stderr)


def test_an_unreachable_prefect_server_is_one_message(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/api"
        done = run_process("train", write_config(shapes_job(tmp_path), tmp_path / "job.yaml"), api_url=url)
    assert done.returncode == 2 and re.fullmatch(r"error: PREFECT_API_URL is .*\n", done.stderr)


@pytest.mark.parametrize(
    ("override", "status", "message"),
    [
        ("tasks.main.train=gone.csv", 2, "gone.csv does not exist"),
        ("model.hiden=[3]", 2, "Did you mean model.hidden?"),
        ("tasks.main.target='[red]\\x'", 2, "'[red]\\\\x'"),
        ("store=train.csv/runs", 2, "store: cannot write to"),
        ("training.optimizer={name: sgd, lr: 1e30}", 1, "diverged in epoch 1, round 1"),
    ],
)
def test_a_failure_has_its_status_and_harms_nothing_stored(cli, tmp_path, override, status, message):
    config = write_config(shapes_job(tmp_path), tmp_path / "job.yaml")
    assert cli("train", config)[0] == 0
    stored = {path: path.read_bytes() for path in tmp_path.glob("store/**/*") if path.is_file()}
    code, output, messages = cli("train", config, "--set", override)
    assert (code, output) == (status, "")
    assert message in next(line for line in messages.splitlines() if line.startswith("error: "))
    assert stored == {path: path.read_bytes() for path in stored}


def test_predict_keeps_the_input_as_written(cli, model, tmp_path):
    (tmp_path / "new.csv").write_text('id,colour,mass,width\n007,red,1.50,NA\n"a,\nb",blue,,2\n')
    status, output, _ = cli("predict", model, "new.csv")
    rows = pd.read_csv(io.StringIO(output), dtype=str, keep_default_na=False)
    assert status == 0 and list(rows.columns[4:]) == ["prediction", "probability_big", "probability_small"]
    assert rows.to_numpy()[:, :4].tolist() == [["007", "red", "1.50", "NA"], ["a,\nb", "blue", "", "2"]]


def test_a_gap_in_the_only_column_is_a_row(cli, train, tmp_path):
    model = train(settings_for(str(write(shapes()[["width", "label"]], tmp_path / "a.csv")))).model
    write(pd.DataFrame({"width": [0.1, None, 0.9]}), tmp_path / "new.csv")
    assert len(pd.read_csv(io.StringIO(cli("predict", model, "new.csv")[1]))) == 3


READ_BACK = {
    "out.csv": pd.read_csv,
    "out.csv.gz": pd.read_csv,
    "out.tsv": pd.read_table,
    "out.parquet": pd.read_parquet,
    "out.jsonl": lambda path: pd.read_json(path, lines=True),
}


@pytest.mark.parametrize("name", READ_BACK)
def test_predict_writes_the_format_of_the_extension(cli, model, tmp_path, name):
    write(NEW[:20], tmp_path / "part-0.parquet")
    write(NEW[20:][NEW.columns[::-1]], tmp_path / "part-1.jsonl")
    assert cli("predict", model, "part-*", "-o", name)[:2] == (0, "")
    pd.testing.assert_frame_equal(READ_BACK[name](name), shardfit.load(model).predict(NEW), check_dtype=False)


def test_an_output_is_whole_or_absent_and_never_an_input(cli, model, tmp_path):
    content = write(NEW, tmp_path / "new.csv").read_text() + "1,2"
    (tmp_path / "new.csv").write_text(content)
    assert cli("predict", model, "new.csv", "-o", "out.csv")[0] == 2
    assert "names no format" in cli("predict", model, "new.csv", "-o", "out.xlsx")[2]
    assert "is also an input" in cli("predict", model, "*.csv", "-o", "./new.csv")[2]
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("new.csv", content)]


def test_formulas_stay_text_in_a_spreadsheet(cli, model, tmp_path):
    notes = ["=1+2", "@cmd", "-2+3", "-1.5", "-", "plain"]
    write(NEW[:6].assign(note=notes), tmp_path / "new.csv")
    _, output, messages = cli("predict", model, "new.csv")
    assert pd.read_csv(io.StringIO(output)).note.tolist() == ["'=1+2", "'@cmd", "'-2+3", "-1.5", "-", "plain"]
    assert "apostrophe: 3" in messages
    assert pd.read_csv(io.StringIO(cli("predict", model, "new.csv", "--verbatim")[1])).note.tolist() == notes


def test_a_model_of_headerless_files_takes_rows_with_or_without_target_and_header(cli, train, tmp_path):
    frame = shapes().drop(columns="price")
    frame.to_csv("train.data", index=False, header=False)
    model = train(settings_for(str(tmp_path / "train.data"), read={"columns": list(frame.columns)})).model
    frame.drop(columns="label").to_csv("bare.csv", index=False, header=False)
    frame[frame.columns[::-1]].to_csv("named.csv", index=False)
    outputs = [
        pd.read_csv(io.StringIO(cli("predict", model, name)[1])) for name in ("train.data", "bare.csv", "named.csv")
    ]
    assert [rows.probability_big.tolist() for rows in outputs] == [outputs[0].probability_big.tolist()] * 3


def test_evaluate(cli, model, tmp_path):
    NEW.to_csv("new.csv", index=False, sep=";", decimal=",")
    expected = shardfit.load(model).evaluate(NEW)
    assert json.loads(cli("evaluate", model, "new.csv", "--read", "decimal=,", "--json")[1])["metrics"] == expected
    assert f"{expected['auc']:.4f}" in cli("evaluate", model, write(NEW, tmp_path / "new.parquet"))[1]
    assert "is not a model folder" in cli("evaluate", tmp_path, "new.csv")[2]
    assert "has no task 'other'" in cli("evaluate", model, "new.csv", "--task", "other")[2]


@pytest.mark.parametrize(("target", "task_type"), [("label", "classification"), ("no: #price.net", "regression")])
def test_init_writes_a_config_that_trains(cli, tmp_path, target, task_type):
    write(shapes().rename(columns={"price": "no: #price.net"}), tmp_path / "my data.csv")
    assert "shardfit train my-data.yaml" in cli("init", "my data.csv", "--target", target)[1]
    config = shardfit.load_config("my-data.yaml")
    assert [(task.type, task.target) for task in config.tasks.values()] == [(task_type, target)]
    assert cli("train", "my-data.yaml", "--set", "training.max_epochs=1", "--set", "compute.engine=inline")[0] == 0
    assert "File exists" in cli("init", "my data.csv", "--target", target)[2]


def test_the_defaults_that_init_shows_are_the_defaults(cli, tmp_path):
    write(NEW, tmp_path / "a.csv")
    cli("init", "a.csv", "--target", "label", "-o", "configs/a.yaml")
    commented = Path("configs/a.yaml").read_text()
    Path("configs/b.yaml").write_text(re.sub(r"(?m)^( *)# (\w+: )", r"\1\2", commented))
    assert "  # dropout: " in commented and "train: ../a.csv" in commented
    assert shardfit.load_config("configs/b.yaml") == shardfit.load_config("configs/a.yaml")
