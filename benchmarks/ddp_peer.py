"""The reference workload on two cores, with shardfit's layers, optimizer and allocator settings.

`DDP` is two processes under DistributedDataParallel. `DDP-tuned` also schedules gloo's threads as shardfit's allreduce
does. `plain` is one process with two threads. Given a further folder, it saves a checkpoint there after each epoch, and
starts again from that at once if a process dies, as torchrun would.
"""

import json
import os
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import median

import pandas as pd
import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException
from torch.nn.parallel import DistributedDataParallel

from shardfit.learning.linear import Linear
from shardfit.tasks.cluster import ALLOCATOR_SETTINGS
from shardfit.tasks.work.links import starting_patient_threads

CORES, EPOCHS, BATCH_SIZE = 2, 10, 128
PROCESSES = {"DDP": 2, "DDP-tuned": 2, "plain": 1}


def load(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
    frame = pd.read_parquet(path)
    labels = torch.tensor(frame.pop("label").to_numpy(), dtype=torch.int64)
    return torch.tensor(frame.to_numpy(), dtype=torch.float32).contiguous(), labels


def work(rank: int, folder: Path, seed: int, peer: str, rendezvous: str, saves: Path | None) -> None:
    processes = PROCESSES[peer]
    torch.set_num_threads(CORES // processes)
    torch.set_flush_denormal(True)
    torch.manual_seed(seed)
    with starting_patient_threads() if peer == "DDP-tuned" else nullcontext():
        dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=processes)
    pixels, labels = load(folder / "train.parquet")
    mean, deviation = pixels.mean(dim=0), pixels.std(dim=0)
    pixels = (pixels - mean) / deviation
    network = nn.Sequential(Linear(784, 512), nn.ReLU(), Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
    parallel = DistributedDataParallel(network, gradient_as_bucket_view=True) if processes > 1 else network
    optimizer = torch.optim.Adam(parallel.parameters(), lr=1e-3, fused=True)
    rates, done = [], 0
    if saves:
        (saves / f"rank-{rank}").write_text(str(os.getpid()))
        if (saves / "checkpoint").exists():
            done, weights, state = torch.load(saves / "checkpoint")
            network.load_state_dict(weights)
            optimizer.load_state_dict(state)
    for epoch in range(done + 1, EPOCHS + 1):
        started = time.perf_counter()
        for rows in torch.randperm(len(labels))[rank::processes].split(BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(parallel(pixels.index_select(0, rows)), labels[rows]).backward()
            optimizer.step()
        rates.append(len(labels) / (time.perf_counter() - started))
        if saves and rank == 0:
            torch.save((epoch, network.state_dict(), optimizer.state_dict()), saves / "draft")
            (saves / "draft").replace(saves / "checkpoint")
            (saves / f"epoch-{epoch}").touch()
    if rank == 0:
        pixels, labels = load(folder / "test.parquet")
        accuracy = (network((pixels - mean) / deviation).argmax(dim=1) == labels).float().mean().item()
        print(json.dumps({"rows_per_second": median(rates), "accuracy": accuracy}))
    dist.destroy_process_group()


if __name__ == "__main__":
    folder, seed, peer = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    threads = str(CORES // PROCESSES[peer])
    os.environ.update(ALLOCATOR_SETTINGS, OMP_NUM_THREADS=threads, MKL_NUM_THREADS=threads)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    saves = Path(sys.argv[4]) if sys.argv[4:] else None

    def attempt() -> None:
        with tempfile.TemporaryDirectory() as scratch:
            arguments = (folder, seed, peer, f"{scratch}/rendezvous", saves)
            torch.multiprocessing.spawn(work, arguments, nprocs=PROCESSES[peer])

    try:
        attempt()
    except (ProcessExitedException, ProcessRaisedException):
        if not saves:
            raise
        attempt()
