"""The other files that a module reads, and the copies of remote ones."""

import sys

import fsspec
import pytest
import safetensors.torch
import torch
from own_modules import job_for, write_points

import shardfit
from shardfit.flows.runtime.checks import find_kind
from shardfit.kinds.module.copies import LocalCopies
from shardfit.kinds.module.files import ItemFiles
from shardfit.learning.runtime.own_files import is_installed
from shardfit.learning.runtime.user_code import import_function

pytestmark = pytest.mark.usefixtures("tried_in_this_process")

HEAD = """
from pathlib import Path
from safetensors.torch import load_file
from own_modules import Noise, Points
HERE = Path(__file__).parent
class Late(Noise):
    def __getitem__(self, row):
        self.train and row == 41 and (HERE / "scale.txt").read_text()
        return self.rows[row]
class Net(Points):
    """
INIT = "def __init__(self, path=None): super().__init__();"


def project(folder, method, **task):
    (folder / "reading.py").write_text(HEAD + method)
    (folder / "scale.txt").write_text("1")
    job = job_for(folder, "reading:Net", write_points(folder, ["a"], rows=150), dev_fraction=0, **task)
    return job | {"training": {"max_epochs": 1, "batch_size": 150}}


def fingerprint(job):
    config = shardfit.load_config(job)
    return find_kind(config).locate("main", None).fingerprint


@pytest.mark.parametrize(
    "method",
    [
        f"{INIT} (HERE / 'scale.txt').read_text()",
        "def dataset(self, files, train): return Late(super().dataset(files, train), train)",
        f"{INIT} __import__('numpy').memmap(HERE / 'scale.txt')",
    ],
    ids=["at the start", "in one item", "mapped"],
)
def test_a_file_that_is_not_listed_is_refused(train, tmp_path, method):
    job = project(tmp_path, method)
    job["compute"]["loaders"] = 1
    with pytest.raises(shardfit.InputError, match=r"reads 'scale\.txt'.*depends: \[scale\.txt\]"):
        train(job)
    job["tasks"]["main"]["depends"] = str(tmp_path / "scale.txt")
    before = train(job) and fingerprint(job)
    (tmp_path / "scale.txt").write_text("2")
    assert fingerprint(job) != before


def test_a_path_in_the_options_starts_at_the_config(tmp_path, monkeypatch):
    job = project(
        tmp_path, f"{INIT} self.text = Path(path[0]).read_text(), path[1]", options={"path": ["scale.txt", "far"]}
    )
    monkeypatch.chdir(tmp_path / "far")
    (tmp_path / "far" / "scale.txt").write_text("another")
    assert shardfit.TaskManager(job)._network.module.text == ("1", "far")
    before = fingerprint(job)
    (tmp_path / "scale.txt").write_text("2")
    assert fingerprint(job) != before


@pytest.mark.parametrize(
    ("read", "path", "is_pretrained"),
    [
        ("path", "base", True),
        ("'./base'", None, True),
        ("load_file(f'{path}/model.safetensors')", "./base", False),
        ("load_file(HERE / 'base' / 'model.safetensors')", None, False),
    ],
)
def test_weights_that_python_does_not_see_being_read_count(tmp_path, read, path, is_pretrained):
    job, found = project(tmp_path, f"{INIT} {read}", options={"path": path}), []
    (tmp_path / "base").mkdir()
    if is_pretrained:
        (tmp_path / "base" / "config.json").write_text("{}")
    for value in (1, 1, 2):
        safetensors.torch.save_file({"weight": torch.tensor(value)}, tmp_path / "base" / "model.safetensors")
        found.append(fingerprint(job))
    assert found[0] == found[1] != found[2]


def test_the_cache_keeps_to_its_size_and_lists_once(tmp_path, monkeypatch):
    memory, find, listings = fsspec.filesystem("memory"), ItemFiles.find, []
    job = job_for(tmp_path, "own_modules:Points", f"memory://{tmp_path.name}/*.bin")

    def fetched(night, size=2500):
        for name in "ab":
            memory.pipe(f"/{tmp_path.name}/{name}.bin", f"{name}{night}".encode() * 250)
        config = shardfit.load_config(job, [f"compute={{cache_dir: {tmp_path}, cache_gb: {size / 1e9:.9f}}}"])
        copies = LocalCopies(config, str(night))
        paths = [copies.paths([each])[0] for each in find(config).hashed["train"]]
        assert [each.read_text()[:2] for each in paths] == [f"a{night}", f"b{night}"]
        return copies

    monkeypatch.setattr(ItemFiles, "find", lambda config: listings.append(config) or find(config))
    in_use = fetched(1)
    for night in (2, 3, 4):
        fetched(night)
    kept = [each.read_text()[:2] for each in (tmp_path / "files").iterdir() if each.is_file()]
    assert in_use.are_unchanged() and sorted(kept) == ["a1", "a4", "b1", "b4"] and len(listings) == 4
    with pytest.raises(shardfit.InputError, match=r"cache_gb is 9e-07, but a worker needs all 1e-06 GB"):
        fetched(5, 900)


def test_a_package_that_pip_put_in_a_folder_is_no_code_of_the_users(tmp_path, monkeypatch):
    (tmp_path / "lib-1.0.dist-info").mkdir()
    (tmp_path / "lib-1.0.dist-info/RECORD").write_text("lib/__init__.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert is_installed(tmp_path / "lib/__init__.py") and not is_installed(tmp_path / "net.py")


def test_a_namesake_is_forgotten_while_another_thread_imports(tmp_path, monkeypatch):
    class Importing(str):
        def partition(self, separator):
            monkeypatch.setitem(sys.modules, "latecomer", sys)
            return super().partition(separator)

    for project_name in "ab":
        (tmp_path / project_name).mkdir()
        (tmp_path / project_name / "namesake.py").write_text(f"def name(): return {project_name!r}")
    import_function("namesake:name", "module", str(tmp_path / "a"))
    monkeypatch.setitem(sys.modules, Importing("trigger"), sys)
    assert import_function("namesake:name", "module", str(tmp_path / "b"))() == "b" and "latecomer" in sys.modules
