"""What shardfit writes on a local disk is no more open than what it was made from, or what it replaces."""

import os
import stat
from pathlib import Path

import pytest
from samples import shapes, shapes_job, write

import shardfit
from shardfit import InputError
from shardfit.flows.runtime.checks import check_job
from shardfit.serving.output_files import output_file
from shardfit.storage.fs.store import Store

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs leave to give files away")


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def mode_after_the_checks(job):
    check_job(shardfit.load_config(job))
    return mode_of(Path(job["store"], "sample"))


def test_a_private_input_gives_a_private_store_even_one_that_was_open(train, tmp_path):
    job = shapes_job(tmp_path)
    assert mode_after_the_checks(job) == 0o755
    (tmp_path / "train.csv").chmod(0o600)
    train(job)
    assert [(each.name, mode_of(each)) for each in (tmp_path / "store").iterdir()] == [("sample", 0o700)]
    # It still holds the rows that were private.
    (tmp_path / "train.csv").chmod(0o644)
    assert mode_after_the_checks(job) == 0o700


@pytest.mark.parametrize(
    ("file", "folder", "expected"),
    [(0o644, 0o711, 0o755), (0o640, 0o755, 0o750), (0o604, 0o755, 0o700), (0o644, 0o700, 0o700), (0o644, 0o750, 0o750)],
)
def test_the_closest_file_decides_with_the_folders_on_its_way(tmp_path, file, folder, expected):
    (tmp_path / "vault").mkdir(folder)
    write(shapes(50), tmp_path / "vault/test.csv").chmod(file)
    (tmp_path / "link.csv").symlink_to("vault/test.csv")
    assert mode_after_the_checks(shapes_job(tmp_path, test=str(tmp_path / "link.csv"))) == expected


@as_root
def test_another_groups_file_is_closed_to_the_stores_group(tmp_path):
    job = shapes_job(tmp_path)
    (tmp_path / "train.csv").chmod(0o640)
    os.chown(tmp_path / "train.csv", -1, 4242)
    assert mode_after_the_checks(job) == 0o700


def test_a_parent_model_counts_as_an_input(train, tmp_path):
    job = shapes_job(tmp_path)
    (tmp_path / "train.csv").chmod(0o600)
    job["model"]["init_from"] = train(job).model
    (tmp_path / "train.csv").chmod(0o644)
    assert mode_after_the_checks(job | {"store": str(tmp_path / "other")}) == 0o700


def test_data_without_a_mode_starts_private_and_may_be_opened(tmp_path):
    job = shapes_job(tmp_path)
    Store(f"memory://{tmp_path}").write("a.csv", (tmp_path / "train.csv").read_bytes())
    job["tasks"]["main"]["train"] = f"memory://{tmp_path}/a.csv"
    assert mode_after_the_checks(job) == 0o700
    (tmp_path / "store/sample").chmod(0o750)
    assert mode_after_the_checks(job) == 0o750


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_an_output_keeps_the_mode_of_the_file_that_it_replaces(tmp_path, mode):
    (path := tmp_path / "out.csv").touch()
    path.chmod(mode)
    os.utime(path, (0, 0))
    with output_file(str(path)) as file:
        file.write(b"new")
        assert [mode_of(draft) for draft in tmp_path.glob("*.draft")] == [0o600]
    assert (mode_of(path), path.read_bytes()) == (mode, b"new") and path.stat().st_mtime > 0


@as_root
def test_an_output_keeps_its_owner_and_a_new_one_follows_the_umask(tmp_path):
    def rewritten():
        with output_file(str(tmp_path / "out.csv")) as file:
            file.write(b"new")
        return (tmp_path / "out.csv").stat()

    assert stat.S_IMODE(rewritten().st_mode) == 0o644
    os.chown(tmp_path / "out.csv", 4242, 4343)
    assert ((facts := rewritten()).st_uid, facts.st_gid) == (4242, 4343)


def test_an_output_that_is_a_link_stays_one(tmp_path):
    link, real = tmp_path / "latest.csv", tmp_path / "runs/1.csv"
    link.symlink_to("runs/1.csv")
    for content in (b"new", b"newer"):
        with output_file(str(link)) as file:
            file.write(content)
        assert (link.is_symlink(), real.read_bytes()) == (True, content)


def test_a_link_that_leads_in_a_circle_is_refused(tmp_path):
    (tmp_path / "a.csv").symlink_to("a.csv")
    with pytest.raises(InputError, match=r"Cannot write .*symbolic links"), output_file(str(tmp_path / "a.csv")):
        pass


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's link")
def test_another_users_link_is_not_followed(tmp_path):
    (tmp_path / "a.csv").symlink_to("own.csv")
    os.lchown(tmp_path / "a.csv", 4321, 4321)
    with pytest.raises(InputError, match="another user's link"), output_file(str(tmp_path / "a.csv")):
        pass
    assert not (tmp_path / "own.csv").exists()
