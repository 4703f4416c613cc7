import re
import runpy
from pathlib import Path

import pytest
import torch
from samples import shapes, write

import shardfit

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def first_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_references_are_current():
    for page, text in runpy.run_path(str(ROOT / "docs" / "generate_references.py"))["pages"]().items():
        assert page.read_text() == text, "Run `make docs`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    sections = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text())
    assert [each for each in sections if each[1] not in anchors(page.parent / (each[0] or page.name))] == []


def test_the_public_names_exist_and_are_documented():
    page = (ROOT / "docs" / "python.md").read_text()
    assert all(getattr(shardfit, name) for name in shardfit.__all__)
    assert [name for name in shardfit.__all__ if not re.search(rf"`{name}\b", page)] == []


def test_the_readme_config_and_the_python_example_run(prefect_url, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(shapes().rename(columns={"label": "income"}), tmp_path / "income.csv")
    quick = "training: {max_epochs: 2}\ncompute: {engine: inline}\n"
    Path("income.yaml").write_text(first_block("README.md", "yaml") + quick)
    exec(first_block("docs/python.md", "python"))
    assert "'accuracy': " in capsys.readouterr().out


def test_the_example_of_a_users_test_passes_and_spares_the_real_store(shardfit_sandbox, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(shapes(2000).rename(columns={"label": "income"}), tmp_path / "income.csv")
    Path("income.yaml").write_text(first_block("README.md", "yaml") + "credentials: production\n")
    exec(first_block("docs/scheduling.md", "python"), module := {})
    module["test_the_nightly_retrain"](shardfit_sandbox)
    assert list(shardfit_sandbox.store.glob("income/registry/versions/*")) and not Path("runs").exists()


def test_the_builder_example_runs(prefect_url, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(first_block("docs/builder.md", "python").replace(".build()", ".set_workers('inline').build()"), {})
    assert "[0 1 2 3 4]" in capsys.readouterr().out


def test_the_own_loop_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(first_block("docs/own-loop.md", "python"), {})
    assert capsys.readouterr().out == "loss 0.00\n"


def test_each_guarantee_names_tests_that_exist():
    page = (ROOT / "docs" / "guarantees.md").read_text()
    cited = re.findall(r"`(\w+)`: (`\w+`(?:, `\w+`)*)", page)
    wanted = [(file, f"def test_{name.strip('`')}") for file, names in cited for name in names.split(", ")]
    assert len(wanted) > 25
    assert [each for each in wanted if each[1] not in (ROOT / "tests" / f"test_{each[0]}.py").read_text()] == []
