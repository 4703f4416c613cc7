"""Config files that share a name and a store."""

import shutil
from pathlib import Path

import pytest
from samples import Project

import shardfit
from shardfit.flows.runtime.config_turns import taking_turn
from shardfit.flows.runtime.progress import listening


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


def turn(path, *overrides):
    """Take a turn with no work in it, and say how that went."""
    events = []
    try:
        with listening(events.append), taking_turn(path, overrides, shardfit.load_config(path, overrides)):
            pass
    except shardfit.InputError:
        return "refused"
    return "noted" if events else "quiet"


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
