"""The copies of remote files that streaming keeps on the disk."""

import gc
import hashlib
import threading

from shardfit.storage.fs import scratch_copies
from shardfit.storage.fs.sources import Source

CONTENT = b"some bytes"


def fetch(copies, name):
    source = Source(name, name, "", len(CONTENT))
    return copies.fetch(source, hashlib.sha256(CONTENT).hexdigest(), copies.folder / name / "file")


def test_a_copy_stays_while_it_is_in_use_or_fits(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch_copies, "download_unchecked", lambda _, draft: draft.write_bytes(CONTENT))
    copies = scratch_copies.ScratchCopies(tmp_path)
    copies.most_bytes = 3 * len(CONTENT)
    in_use = fetch(copies, "a")
    in_use.wait()
    for name in "bcd":
        fetch(copies, name).wait()
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a", "c", "d"]
    del in_use
    fetch(copies, "e").wait()
    assert sorted(each.name for each in tmp_path.iterdir()) == ["c", "d", "e"]


def test_a_download_ends_though_its_thread_collects_its_copy(tmp_path, monkeypatch):
    is_garbage = threading.Event()

    def download(_, draft):
        is_garbage.wait()
        gc.collect()
        draft.write_bytes(CONTENT)

    monkeypatch.setattr(scratch_copies, "download_unchecked", download)
    copies = scratch_copies.ScratchCopies(tmp_path)
    first = fetch(copies, "a")
    arrival = first.arrival
    first.cycle = first
    second = fetch(copies, "b")
    del first
    is_garbage.set()
    assert arrival.exception(timeout=30) is None
    second.wait()
