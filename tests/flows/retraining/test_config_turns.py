"""Config files that share a name and a store."""

import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
from samples import Project

import shardfit
from shardfit.flows.runtime.config_turns import taking_turn


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


def turn(path, *overrides):
    """Take a turn with no work in it, and say how that went."""
    try:
        config = shardfit.load_config(path, overrides)
        with patch("shardfit.flows.runtime.config_turns.announce") as announce, taking_turn(path, overrides, config):
            pass
    except shardfit.InputError:
        return "refused"
    return "noted" if announce.called else "quiet"


@pytest.mark.parametrize(
    ("order", "outcomes"),
    [
        ("ababab", "quiet noted noted refused quiet refused"),
        ("abbb", "quiet noted quiet quiet"),
        ("abbabab", "quiet noted quiet noted noted refused quiet"),
        ("abcabc", "quiet noted noted noted refused refused"),
    ],
)
def test_a_successor_takes_over_and_an_alternation_is_stopped(project, order, outcomes):
    files = {letter: shutil.copy(project.config, project.folder / f"{letter}.yaml") for letter in order}
    assert [turn(files[letter]) for letter in order] == outcomes.split()


def test_a_moved_copied_renamed_or_linked_project_is_no_second_config(project, tmp_path):
    outcomes = [turn(project.config)]
    copy = Path(shutil.copytree(project.folder, tmp_path / "copy"))
    outcomes += [turn(copy / "sample.yaml"), turn(project.config), turn(copy / "sample.yaml")]
    moved = project.folder.rename(tmp_path / "moved")
    outcomes.append(turn(moved / "sample.yaml"))
    renamed = (moved / "sample.yaml").rename(moved / "renamed.yaml")
    (tmp_path / "link").symlink_to(moved)
    outcomes += [turn(path) for path in [renamed, tmp_path / "link" / "renamed.yaml"] * 2]
    assert set(outcomes) == {"quiet"}


def test_a_name_from_the_command_line_counts_and_a_refusal_ends_with_the_other_file(project):
    other = shutil.copy(project.config, project.folder / "other.yaml")
    assert [turn(path, "name=shared") for path in [project.config, other] * 2][-1] == "refused"
    Path(project.config).unlink()
    assert turn(other, "name=shared") == "quiet"


def test_retrain_refuses_the_second_of_two_configs_in_use(prefect_url, project):
    project.add_rows(300)
    other = shutil.copy(project.config, project.folder / "other.yaml")
    project.retrain()
    shardfit.retrain(other)
    assert project.retrain().decision == "skipped"
    assert "was last retrained by" in str(project.events)
    with pytest.raises(shardfit.InputError, match=r"other\.yaml and .*sample\.yaml both retrain .* its own name"):
        shardfit.retrain(other, ["seed=1"], ignore_champion=True)
    assert project.registry.champion_number == 1
