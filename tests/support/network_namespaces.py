"""Run inside a network namespace of its own: trains on a cluster whose parts each have one too.

Both workers and the flow have a link to the scheduler and to the store, and no other. No machine forwards packets.
Each has an empty disk of its own over the flow's folder. It prints each config's result, a line each.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from servers import WORKER_SETTINGS, Processes, eventually, moto_command, scheduler_command, worker_command

ADDRESSES = {"flow": "10.77.0.1", "scheduler": "10.77.0.2", "store": "10.77.0.3", "a": "10.77.0.4", "b": "10.77.0.5"}
LINKS = [(one, other) for one in ("flow", "a", "b") for other in ("scheduler", "store")]


def main(folder, *configs):
    os.environ.update(
        WORKER_SETTINGS,
        AWS_ENDPOINT_URL=f"http://{ADDRESSES['store']}:9000",
        TMPDIR=folder,
        XDG_CACHE_HOME=folder,
    )
    with Processes(Path(folder)) as processes:
        pids = {"flow": os.getpid()}
        for name in ADDRESSES.keys() - pids.keys():
            alone = 'mount -t tmpfs none "$0" && echo ready && exec sleep 3600'
            holder = processes.start(name, "unshare", "--net", "--mount", "sh", "-c", alone, folder)
            assert eventually(lambda name=name: "ready" in processes.log_of(name)), processes.log_of(name)
            pids[name] = holder.pid

        def within(name, *command):
            return ["nsenter", f"--target={pids[name]}", "--net", "--mount", *map(str, command)]

        def ip(name, words):
            subprocess.run(within(name, "ip", *words.split()), check=True)

        def reaches(name, other, port):
            probe = f"import socket; socket.create_connection(('{ADDRESSES[other]}', {port}), 2)"
            return subprocess.run(within(name, sys.executable, "-c", probe), capture_output=True).returncode == 0

        for name, address in ADDRESSES.items():
            ip(name, "link set lo up")
            ip(name, f"address add {address}/32 dev lo")
        for one, other in LINKS:
            ip("flow", f"link add name to-{other} netns {pids[one]} type veth peer name to-{one} netns {pids[other]}")
            for here, there in [(one, other), (other, one)]:
                ip(here, f"link set to-{there} up")
                ip(here, f"route add {ADDRESSES[there]}/32 dev to-{there} src {ADDRESSES[here]}")

        scheduler = f"tcp://{ADDRESSES['scheduler']}:8786"
        processes.start("store", *within("store", *moto_command(ADDRESSES["store"], 9000)))
        processes.start("scheduler", *within("scheduler", *scheduler_command(ADDRESSES["scheduler"], 8786)))
        for name in "ab":
            processes.start(name, *within(name, *worker_command(scheduler, ADDRESSES[name]), "--worker-port", 7000))
        assert eventually(lambda: all("Registered to" in processes.log_of(name) for name in "ab"), 120)
        assert eventually(lambda: reaches("a", "store", 9000), 120) and reaches("scheduler", "b", 7000)
        assert not (reaches("a", "b", 7000) or reaches("b", "a", 7000) or reaches("flow", "a", 7000))
        assert subprocess.run(within("a", "test", "-e", f"{folder}/train.csv")).returncode == 1

        upload = (
            f"import s3fs; s3 = s3fs.S3FileSystem(); s3.mkdir('only'); s3.put_file('{folder}/train.csv', 'only/a.csv')"
        )
        subprocess.run([sys.executable, "-c", upload], check=True)
        remote = ["store=s3://only/store", "tasks.main.train=s3://only/a.csv", f"compute={{address: '{scheduler}'}}"]
        for config in configs:
            command = [sys.executable, "-m", "shardfit", "train", config, "--json"]
            done = subprocess.run([*command, *(f"--set={each}" for each in remote)], capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            print(json.dumps(json.loads(done.stdout) | {"said": done.stderr}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
