"""A cluster on loopback in which any part can be broken: S3 behind a faulty proxy, Prefect, Dask, and the flow."""

import json
import os
import re
import subprocess
import sys
from contextlib import suppress

import s3fs
from distributed import Client
from faulty_s3 import Proxy
from servers import Processes, eventually, free_port, kill_all_of
from trap import Trap

BUCKET = "chaos"
SECRET = "chaos-secret-key"
_TIMEOUT_SECONDS = 2


class Rig(Processes):
    def open(self, weed):
        """Start every server. `weed` is SeaweedFS's program, and with none the S3 server is moto."""
        ports = {name: free_port() for name in ("s3", "proxy", "prefect", "scheduler")}
        self._ports = ports
        self.address = f"tcp://127.0.0.1:{ports['scheduler']}"
        for name in [name for name in os.environ if name.startswith(("PREFECT_", "AWS_", "FSSPEC_"))]:
            del os.environ[name]
        os.environ.update(
            DO_NOT_TRACK="1",
            PREFECT_HOME=str(self.folder / "prefect"),
            PREFECT_API_URL=f"http://127.0.0.1:{ports['prefect']}/api",
            PREFECT_SERVER_ANALYTICS_ENABLED="false",
            PREFECT_SERVER_UI_ENABLED="false",
            XDG_CACHE_HOME=str(self.folder / "cache"),
            AWS_EC2_METADATA_DISABLED="true",
            AWS_ACCESS_KEY_ID="chaos",
            AWS_SECRET_ACCESS_KEY=SECRET,
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{ports['proxy']}",
            # botocore would otherwise absorb most errors before shardfit saw them.
            AWS_MAX_ATTEMPTS="1",
            FSSPEC_S3=json.dumps({"config_kwargs": {"read_timeout": _TIMEOUT_SECONDS}}),
        )
        self.trap = Trap(self.folder / "trap")
        self.workers = []
        self.flow = None
        self.proxy = self.enter_context(Proxy(ports["proxy"], ports["s3"]))
        self.callback(self.proxy.shutdown)
        if weed:
            self._seaweed(weed)
        else:
            self.moto(ports["s3"])
        self.s3 = s3fs.S3FileSystem(endpoint_url=f"http://127.0.0.1:{ports['s3']}", use_listings_cache=False)
        self.start_cluster(2)
        self.start_prefect()
        self.s3.mkdir(BUCKET)

    def start_prefect(self):
        port = self._ports["prefect"]
        command = [sys.executable, "-m", "prefect", "server", "start", "--host", "127.0.0.1", "--port", port]
        self.prefect = self.start("prefect", *command, "--no-services", port=port)

    def start_cluster(self, workers):
        for worker in self.workers:
            kill_all_of(worker)
        self.dask = self.scheduler(self._ports["scheduler"])
        self.workers = [self.worker(self.address) for _ in range(workers)]

    def count_workers(self):
        with Client(self.address, set_as_default=False) as client:
            return len(client.nthreads())

    def worker_pids(self):
        with Client(self.address, set_as_default=False) as client:
            return list(client.run(os.getpid).values())

    def begin_run(self, parallel):
        self.parallel = parallel
        self._first_request = len(self.proxy.seen)
        self.keeps_states = parallel["sync"] != "allreduce"

    @property
    def requests(self):
        """The requests that the proxy has seen in this run."""
        return self.proxy.seen[self._first_request :]

    def last_rounds_workers(self):
        """Count the workers that trained the last round in this run's log."""
        for line in reversed(self.requests):
            if found := re.search(r"^PUT /(.*/runs/.*/log/\d+\.json)", line):
                # The request may still be under way.
                with suppress(FileNotFoundError):
                    entry = json.loads(self.s3.cat_file(found[1]))
                    if entry["kind"] == "round":
                        return len({stint["worker"] for stint in entry["stints"]})
        return 0

    def start_flow(self, name, *arguments):
        self._name = name
        self._arguments = arguments
        command = [sys.executable, "-m", "shardfit", *arguments, "--json"]
        self.flow = self.start(name, *command, output=subprocess.PIPE)

    def restart_flow(self):
        self.flow.stdout.close()
        self.start_flow(self._name, *self._arguments)

    def result(self):
        output = self.flow.communicate(timeout=600)[0]
        assert self.flow.returncode == 0, f"The flow failed:\n{self.said[-3000:]}"
        return json.loads(output)

    @property
    def said(self):
        return self.log_of(self._name)

    @property
    def is_running(self):
        return self.flow.poll() is None

    def sees(self, condition, seconds=120):
        """Wait for the condition, and return whether it came true before the flow ended."""
        eventually(lambda: condition() or not self.is_running, seconds)
        return bool(condition())

    def hears(self, pattern, since):
        return self.sees(lambda: re.search(pattern, self.said[since:]))

    def await_round(self):
        """Wait until the flow has written new weights."""
        seen = len(self.proxy.seen)

        def has_weights():
            return any(re.search(r"^PUT .*/blocks/0*[1-9]\d*-model-weights", line) for line in self.proxy.seen[seen:])

        assert self.sees(has_weights, 240) or not self.is_running, f"The flow is stuck:\n{self.said[-3000:]}"

    def _seaweed(self, weed):
        keys = [{"accessKey": "chaos", "secretKey": SECRET}]
        identity = {"name": "chaos", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "seaweed").mkdir()
        (self.folder / "seaweed.json").write_text(json.dumps({"identities": [identity]}))
        parts = ("master", "volume", "filer")
        ports = [f"-{part}.port{kind}={free_port()}" for part in parts for kind in ("", ".grpc")]
        s3 = ["-s3", f"-s3.port={self._ports['s3']}", f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0"]
        s3.append("-s3.config=seaweed.json")
        loopback = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        sizes = ["-dir=seaweed", "-master.volumeSizeLimitMB=64", "-volume.max=50"]
        self.start("s3", weed, "server", *loopback, *sizes, *ports, *s3, port=self._ports["s3"])
