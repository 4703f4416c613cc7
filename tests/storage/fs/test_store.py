import errno
import json
import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings, strategies as st
from pydantic import TypeAdapter

from shardfit import InputError, StoreError
from shardfit.core.locations import redacted
from shardfit.storage.fs.blocks import Block, read_block, write_block
from shardfit.storage.fs.json_records import pack_record, read_record, reread_record
from shardfit.storage.fs.store import Store, whole_file


@pytest.fixture(params=["local", "memory", "s3"])
def store(request, tmp_path):
    urls = {
        "local": lambda: str(tmp_path / "odd [name]"),
        "memory": lambda: f"memory://{uuid.uuid4().hex}",
        "s3": lambda: request.getfixturevalue("bucket"),
    }
    return Store(urls[request.param]()) / "folder"


def test_files_are_written_listed_and_deleted(store):
    assert store.names() == []
    store.check_writable()
    store.write("b", b"old")
    store.write("b", b"new")
    store.create("a", b"first")
    (store / "below").write("c", b"deep")
    assert (store.names(), store.read("b")) == (["a", "b"], b"new")
    store.delete(["b"])
    assert (store.exists("a"), store.exists("b")) == (True, False)


def test_create_never_replaces(store):
    store.create("entry", b"first")
    with pytest.raises(FileExistsError):
        store.create("entry", b"second")
    assert store.read("entry") == b"first"


@pytest.mark.parametrize("code", [errno.EEXIST, errno.EIO])
def test_a_link_whose_answer_nfs_lost_is_our_own(tmp_path, monkeypatch, code):
    link, store = os.link, Store(str(tmp_path))

    def answered_wrongly(draft, path):
        link(draft, path)
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "link", answered_wrongly)
    store.create("entry", b"same")
    with pytest.raises(FileExistsError):
        store.create("entry", b"same")
    assert store.names() == ["entry"]


@pytest.mark.parametrize("scheme", ["file://", "memory://"])
def test_a_race_has_one_winner(tmp_path, scheme):
    store = Store(f"{scheme}{tmp_path}")
    with ThreadPoolExecutor(4) as threads:
        for race in range(40):
            tries = [threads.submit(store.create, str(race), bytes([racer])) for racer in range(4)]
            winners = [racer for racer, attempt in enumerate(tries) if attempt.exception() is None]
            assert winners == list(store.read(str(race)))


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(RuntimeError), whole_file(tmp_path / "file") as draft:
        draft.write_text("half")
        raise RuntimeError
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


def test_a_damaged_block_is_refused(store):
    block = write_block(store, "block", {"values": torch.arange(4.0)})
    assert read_block(store, block)["values"].tolist() == [0, 1, 2, 3]
    store.write(block.name, store.read(block.name)[:-1] + b"\x01")
    with pytest.raises(StoreError, match="does not match its hash"):
        read_block(store, block)


def test_a_record_that_is_read_again_is_fetched_only_if_it_has_changed(store, monkeypatch):
    kind = TypeAdapter(Block)
    fetched = []
    read = Store.read
    monkeypatch.setattr(Store, "read", lambda self, name: fetched.append(name) or read(self, name))
    for sha256 in ("first", "second"):
        record = Block(name="the same long start " * 20, sha256=sha256)
        store.write("record", pack_record(record))
        assert reread_record(store, "record", kind) == reread_record(store, "record", kind) == record
    assert len(fetched) == 2
    store.delete(["record"])
    with pytest.raises(FileNotFoundError):
        reread_record(store, "record", kind)


def test_a_newer_format_is_refused_by_number(tmp_path):
    fields = json.loads(pack_record(Block(name="a", sha256="b")))
    (tmp_path / "record").write_text(json.dumps(fields | {"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        read_record(Store(str(tmp_path)), "record", TypeAdapter(Block))


@pytest.mark.parametrize(
    "url",
    ["sftp://me:hunter2@127.0.0.1/data", "https://127.0.0.1/a.csv?X-Signature=hunter2", "s3://id:hun/ter2@bucket/a"],
)
def test_credentials_are_hidden(url):
    assert "ter2" not in redacted(f"cannot open {url} today")
    assert "ter2" not in f"{Store(url)} {Store(url)!r}"


@given(place=st.integers(0, 10**6), bit=st.integers(0, 7), name=st.text(max_size=8))
@settings(max_examples=300)
def test_a_flipped_bit_never_gives_another_record(place, bit, name):
    store, record = Store("memory://flipped"), Block(name=name, sha256="0123")
    content = bytearray(pack_record(record))
    content[place % len(content)] ^= 1 << bit
    store.write("record", bytes(content))
    with suppress(InputError, StoreError):
        assert read_record(store, "record", TypeAdapter(Block)) == record


def test_a_large_block_is_the_same_file_as_a_small_one_would_be(tmp_path, monkeypatch):
    tensors = {"b": torch.rand(3, 5).T, "a": torch.arange(3).char()}
    packed = write_block(Store(str(tmp_path / "packed")), "x", tensors)
    monkeypatch.setattr("shardfit.storage.fs.blocks._LARGE_BYTES", 0)
    monkeypatch.setattr(Store, "write", None)
    assert write_block(Store(str(tmp_path / "direct")), "x", tensors) == packed
    first, second = tmp_path.glob("*/*")
    assert first.read_bytes() == second.read_bytes()
    assert first.stat().st_mode == second.stat().st_mode
