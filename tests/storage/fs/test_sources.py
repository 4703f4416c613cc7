"""An input is read in one version, on stores whose range reads take whichever is there."""

from typing import ClassVar

import fsspec
import pytest
from fsspec.registry import _registry
from fsspec.spec import AbstractBufferedFile

from shardfit import InputError
from shardfit.storage.fs.sources import find_sources


class Blob(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        return self.fs.versions[-1][start:end]


class Blobs(fsspec.AbstractFileSystem):
    """One file, whose ETag is quoted in `info` and bare in a listing, as adlfs has it."""

    protocol = "blobs"
    versions: ClassVar[list[bytes]] = []

    def ls(self, path, detail=True, **_):
        return [{"name": "box/a.csv", "type": "file", "size": 100, "etag": f"0x{len(self.versions)}"}]

    def info(self, path, **_):
        (entry,) = self.ls("box")
        if self._strip_protocol(path) != entry["name"]:
            return {"name": "box", "type": "directory", "size": 0}
        return entry | {"etag": f'"{entry["etag"]}"'}

    def _open(self, path, mode="rb", **_):
        return Blob(self, path, mode, block_size=10)


@pytest.fixture
def versions(monkeypatch):
    monkeypatch.setitem(_registry, "blobs", Blobs)
    monkeypatch.setattr(Blobs, "versions", [b"a" * 100])
    return Blobs.versions


def test_a_listed_file_has_not_changed_for_the_quotes_around_its_etag(versions):
    (source,) = find_sources(["blobs://box"], "input")
    with source.open() as file:
        assert file.read() == versions[0]


def test_no_byte_of_a_later_version_is_handed_on(versions):
    (source,) = find_sources(["blobs://box/a.csv"], "input")
    with source.open() as file:
        assert file.read(10) == b"a" * 10
        versions.append(b"b" * 100)
        with pytest.raises(InputError, match="changed while it was being read"):
            file.read()


def test_a_local_file_that_is_overwritten_in_place_is_noticed(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(b"a" * 100_000)
    (source,) = find_sources([str(path)], "input")
    with pytest.raises(InputError, match="changed while it was being read"), source.open() as file:
        content = file.read(10)
        path.write_bytes(b"b" * 100_001)
        content += file.read()
    assert set(content) == set(b"ab")
