import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shardfit.core.errors import LinkError
from shardfit.storage.fs.store import Store
from shardfit.storage.runs.mailbox import Mailbox
from shardfit.tasks.jobs import links, shared_memory

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux's files in memory")

WORKERS = 3


def on_each_worker(folder, work):
    def join(rank):
        seat = links.Seat(Mailbox(Store(str(folder)), "mail"), rank, WORKERS, "127.0.0.1", b"secret")
        with links.open_link(seat, "auto", torch.device("cpu")) as (link, route):
            return route, work(link)

    with ThreadPoolExecutor(WORKERS) as pool:
        return [pool.submit(join, rank) for rank in range(WORKERS)]


def message(sender, receiver, step):
    """Lengths rise and fall from step to step, and few are a multiple of another type's size."""
    seed = (step * WORKERS + sender) * WORKERS + receiver
    lengths = random.Random(seed)
    values = torch.Generator().manual_seed(seed)
    return [
        torch.randint(100, (lengths.randrange(1 + 50 * step),), generator=values).to(dtype)
        for dtype in (torch.int8, torch.float32, torch.bfloat16, torch.int64)
    ]


def exchange(link, steps):
    pauses = random.Random(link.rank)
    for step in range(steps):
        expected = {peer: message(peer, link.rank, step) for peer in link.peers}
        arrived = {peer: list(map(torch.empty_like, tensors)) for peer, tensors in expected.items()}
        link.exchange({peer: message(link.rank, peer, step) for peer in link.peers}, arrived)
        # The others run ahead, and must not write over what has arrived.
        time.sleep(pauses.choice([0, 0, 0.003]))
        torch.testing.assert_close(arrived, expected)
    return steps


@pytest.mark.parametrize("turn_bytes", [1024, 1 << 20])
def test_each_worker_gets_what_was_sent_to_it_through_bounded_memory(tmp_path, monkeypatch, turn_bytes):
    sizes = []
    allocate = os.posix_fallocate

    def noted(descriptor, start, size):
        sizes.append(size)
        allocate(descriptor, start, size)

    monkeypatch.setattr(os, "posix_fallocate", noted)
    monkeypatch.setattr(shared_memory, "_TURN_BYTES", turn_bytes)
    results = on_each_worker(tmp_path, lambda link: exchange(link, 40))
    assert [each.result() for each in results] == [("shared memory", 40)] * WORKERS
    assert max(sizes) <= turn_bytes


def test_a_worker_that_leaves_frees_the_others(tmp_path):
    results = on_each_worker(tmp_path, lambda link: exchange(link, 5) if link.rank else exchange(link, 2) / 0)
    assert isinstance(results[0].exception(), ZeroDivisionError)
    assert all(isinstance(each.exception(), LinkError) for each in results[1:])


def test_all_use_gloo_if_one_finds_another_file_at_a_peers_address(tmp_path, monkeypatch):
    open_outbox, other_tokens = shared_memory._open_outbox, [0]

    def once_as_on_another_machine(pid, token, descriptor):
        return open_outbox(pid, other_tokens.pop() if other_tokens else token, descriptor)

    monkeypatch.setattr(shared_memory, "_open_outbox", once_as_on_another_machine)
    results = on_each_worker(tmp_path, lambda link: exchange(link, 3))
    assert [each.result() for each in results] == [("gloo", 3)] * WORKERS and not other_tokens
