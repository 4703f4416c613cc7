"""A task, a column or a label may be named anything, and is never taken for a path or for markup."""

import pytest
from samples import settings_for, shapes, write, write_config

MARKUP = "[red]a[/b] :smile: \x1b[2J"


@pytest.mark.parametrize("task", ["../../../../x", "[/red] :smile:"])
def test_a_name_is_no_path_and_no_markup(cli, tmp_path, monkeypatch, task):
    (folder := tmp_path / "a" / "b" / "c").mkdir(parents=True)
    monkeypatch.chdir(folder)
    table = shapes().rename(columns={"colour": MARKUP}).replace({"label": {"big": MARKUP}})
    job = settings_for(str(write(table, folder / "train.csv"))) | {"tracking": {"tensorboard": "boards"}}
    config = write_config(job | {"tasks": {task: job["tasks"]["main"]}}, folder / "job.yaml")
    write(table.assign(**{MARKUP: "new"}), folder / "new.csv")

    said = [cli("retrain", config), cli("plan", config), cli("evaluate", config, "new.csv")]
    assert [(status, task in output) for status, output, _ in said] == [(0, True)] * 3
    assert "[red]a[/b] :smile: \\x1b[2J" in said[-1][2]
    assert not any("\x1b[2J" in output + messages for _, output, messages in said)
    written = {path.relative_to(tmp_path).parts[:4] for path in tmp_path.rglob("*") if path.is_file()}
    assert written == {("a", "b", "c", name) for name in ("train.csv", "new.csv", "job.yaml", "store", "boards")}
