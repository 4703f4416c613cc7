"""The manual's examples, run as they are printed. Only their data is made up, and their training cut short."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import typer
from corpus import as_columns, as_frame, requests
from manual import ROOT, blocks
from ruamel.yaml import YAML
from samples import shapes, write
from table_jobs import reviews

import shardfit
from shardfit.cli import app

QUICK = "training: {max_epochs: 2}\ncompute: {engine: inline}\n"


def commands(page):
    lines = (shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines())
    return [words[1:] for words in lines if words[:1] == ["shardfit"]]


@pytest.fixture
def income(prefect_url, tmp_path, monkeypatch):
    """The README's config and files, in the working directory."""
    monkeypatch.chdir(tmp_path)
    table = shapes(2000).rename(columns={"label": "income", "colour": "region"})
    Path("incoming").mkdir()
    Path("data").mkdir()
    for name in ("labelled.csv", "new.csv", "incoming/a.csv"):
        write(table, tmp_path / name)
    write(table[:1000], tmp_path / "data/1.csv")
    write(table[1000:], tmp_path / "data/2.csv")
    Path("income.yaml").write_text(blocks("README.md", "yaml")[0] + QUICK)
    return Path("income.yaml")


@pytest.mark.parametrize(
    ("page", "example"),
    [
        pytest.param(page.name, example, id=f"{page.stem}-{number}")
        for page in sorted((ROOT / "docs").rglob("*.md"))
        for number, example in enumerate(blocks(page, "yaml"))
    ],
)
def test_each_config_is_valid(page, example):
    settings = YAML(typ="safe").load(example)
    base = blocks("docs/how-to/text.md" if page == "text.md" else "README.md", "yaml")[0]
    given = shardfit.load_config(YAML(typ="safe").load(base) | settings).model_fields_set
    assert given >= set(settings)


def test_the_commands_run(income, cli):
    # A rollback needs a version to go back to, and test_serve.py runs `serve`.
    for seed in (1, 2, 3):
        shardfit.retrain(
            income, [f"seed={seed}", "training.max_epochs=1", "tracking.report=false"], ignore_champion=True
        )
    pages = ("retraining", "scheduling", "reports", "predict")
    shown = commands("README.md") + [each for page in pages for each in commands(f"docs/how-to/{page}.md")]
    # A container needs a bucket, and test_container_pools.py has one.
    for command in (each for each in shown if each[0] != "serve" and "--pool" not in each):
        if command[0] == "approve":
            shardfit.retrain(income, ["seed=4", "retrain.approval=manual"], ignore_champion=True)
        status, _, messages = cli(*command)
        assert status == 0, (command, messages)
    assert len(pd.read_csv("predictions.csv")) == len(pd.read_parquet("scored/a.parquet")) == 2000
    assert Path("income.onnx").exists()


def without_figures(text):
    return " ".join(re.sub(r"\b[0-9a-f]{16}\b|[-+]?\d[\d,.:-]*", "#", text).split())


def test_the_tutorial_prints_what_it_shows(cli):
    """Figures may differ, but for version numbers, and `...` stands for anything."""
    Path("make_data.py").write_text(blocks("docs/tutorial.md", "python")[0])
    Path("flats.yaml").write_text(blocks("docs/tutorial.md", "yaml")[0] + QUICK)
    steps = re.findall(r"```sh\n(.*?)```(?:\s+```text\n(.*?)```)?", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    *steps, (serve, _) = steps
    for lines, shown in steps:
        printed = ""
        for program, *arguments in map(shlex.split, lines.splitlines()):
            if program != "shardfit":
                {"python": runpy.run_path, "cp": shutil.copy}[program](*arguments)
                continue
            status, output, messages = cli(*arguments)
            assert status == (2 if shown.startswith("error") else 0), messages
            printed += messages + output
        for piece in re.split(r"\n|\.\.\.", shown):
            assert without_figures(piece) in without_figures(printed)
        assert all(decision in printed for decision in re.findall(r"[Vv]ersion \d \w+ the champion", shown))
    assert "the rows that came after it" in Path("flats-report.html").read_text()
    # `serve` never returns, so it is only parsed here. test_serve.py runs it.
    _, name, *arguments = shlex.split(serve)
    assert typer.main.get_command(app).commands[name].make_context(name, arguments).params["cron"]


def test_the_python_example_runs(income, capsys):
    exec(blocks("docs/reference/python.md", "python")[0])
    assert "'accuracy': " in capsys.readouterr().out


def test_a_users_test_passes_and_spares_the_real_store(income, shardfit_sandbox):
    income.write_text(blocks("README.md", "yaml")[0] + "credentials: production\n")
    exec(blocks("docs/how-to/scheduling.md", "python")[-1], module := {})
    module["test_the_nightly_retrain"](shardfit_sandbox)
    assert list(shardfit_sandbox.store.glob("income/registry/versions/*")) and not Path("runs").exists()


def test_the_factory_example_runs(income, train):
    Path("my_nets.py").write_text("from torch import nn\n" + blocks("docs/how-to/own-network.md", "python")[0])
    income.write_text(income.read_text() + blocks("docs/how-to/own-network.md", "yaml")[0])
    assert train(income, "tracking.report=false").metrics["income"]["dev"]["accuracy"] > 0.7


def test_the_text_example_runs(train, tmp_path):
    as_frame(requests(100)).to_csv(tmp_path / "requests.csv", index=False)
    (tmp_path / "requests.conll").write_text(as_columns(requests(100)))
    (tmp_path / "assistant.yaml").write_text(blocks("docs/how-to/text.md", "yaml")[0])
    result = train(
        tmp_path / "assistant.yaml", "training.max_epochs=1", "compute.engine=inline", "tracking.report=false"
    )
    assert set(result.metrics) == {"intent", "entities"}


def test_the_tables_example_runs(cli):
    frame = reviews(300).rename(columns={"label": "bought"}).assign(search="dress", basket=2)
    frame.to_csv("visits.csv", index=False)
    Path("shop.yaml").write_text(blocks("docs/how-to/tables.md", "yaml")[0] + QUICK)
    train, explain = commands("docs/how-to/tables.md")
    assert cli(*train, "--set", "tracking.report=false")[0] == 0
    (model,) = Path("runs").glob("shop/runs/*/models/*")
    assert "review" in cli(*(model if word == "MODEL" else word for word in explain))[1]


def test_the_builder_example_runs(prefect_url, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(blocks("docs/how-to/builder.md", "python")[0].replace(".build()", ".set_workers('inline').build()"), {})
    assert "[0 1 2 3 4]" in capsys.readouterr().out


def test_the_own_loop_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(blocks("docs/how-to/own-loop.md", "python")[0], {})
    assert capsys.readouterr().out == "loss 0.00\n"


def test_a_module_of_your_own(cli, tmp_path):
    page = "docs/how-to/own-module.md"
    shutil.copytree(ROOT / "configs" / "examples" / "photos", tmp_path / "photos")
    Path("signs.py").write_text(blocks(page, "python")[0])
    Path("signs.yaml").write_text(blocks(page, "yaml")[0] + "compute: {engine: inline}\ntracking: {report: false}\n")
    outputs = [cli(*command) for command in commands(page)]
    assert [status for status, _, _ in outputs] == [0, 0, 0] and outputs[1][1].count(",0,ring") > 20, outputs
