"""The settings of where the work runs, and of how long it is waited for."""

from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from shardfit.configs.section import ImportName, Location, Section

Device = Literal["auto", "cpu", "cuda", "mps"]
Route = Literal["auto", "direct", "gloo", "store"]


class TlsConfig(Section):
    """The files with which the flow proves itself to the scheduler, in PEM format."""

    ca: Location = Field(description="The certificate of the cluster's authority.")
    cert: Location = Field(description="The flow's certificate.")
    key: Location | None = Field(None, description="Its private key, unless that is in the same file.")


class ClusterConfig(Section):
    """A Dask cluster that a run starts when it has work, and closes when it ends."""

    model_config = ConfigDict(serialize_by_alias=True)

    class_name: ImportName = Field(alias="class", description="Its class, such as dask_jobqueue:SLURMCluster.")
    options: dict[str, Any] = Field(default_factory=dict, repr=False, description="The arguments of that class.")
    wait_minutes: PositiveFloat = Field(60.0, description="How long a run may be without any worker.")


class ComputeConfig(Section):
    """Where the work runs. Changing these settings never starts a new run."""

    applies_when = {
        "address": ("engine", ("dask",)),
        "cluster": ("engine", ("dask",)),
        "deadline_seconds": ("engine", ("dask",)),
        "workers": ("address", (None,)),
        "gpus": ("device", ("cuda",)),
    }

    engine: Literal["dask", "inline"] = Field(
        "dask",
        description="dask uses worker processes. inline works in the flow's process, one job at a time.",
    )
    workers: PositiveInt | None = Field(
        None,
        description="Dask worker processes to start. Unset, there is one per replica, up to what the cores or "
        "GPUs allow.",
    )
    address: str | None = Field(
        None, description="The scheduler of a running Dask cluster, to use instead of starting workers."
    )
    cluster: ClusterConfig | None = Field(
        None,
        description="A Dask cluster that the run starts for itself, with `workers` workers: its `class`, such as "
        "dask_jobqueue:SLURMCluster, that class's `options`, and `wait_minutes` (60) without any worker.",
    )
    threads: PositiveInt = Field(
        1, description="PyTorch threads per worker. Another value can change the last bits of the weights."
    )
    device: Device = Field(
        "auto",
        description="What to train on. auto takes cuda if the workers' machine has it, and else cpu. With address it "
        "takes cpu, unless resources has GPU.",
    )
    gpus: tuple[NonNegativeInt, ...] | None = Field(
        None, min_length=1, description="The CUDA devices that local workers take in turn. Unset, they take all."
    )
    route: Route = Field(
        "auto",
        description="How allreduce's workers exchange gradients. direct uses NCCL between GPUs, shared memory "
        "within one Linux machine, and else gloo. auto is direct where the workers can reach each other, and else "
        "goes through the store.",
    )

    deterministic: bool = Field(
        True, description="On CUDA, use only kernels that repeat bit for bit. Without, the weights differ on each run."
    )
    resources: dict[str, PositiveFloat] | None = Field(
        None,
        description="The Dask resources that a worker of the cluster must offer. Unset, it is {GPU: 1} with device "
        "cuda, and else none.",
    )
    tls: TlsConfig | None = Field(None, description="The keys for a tls:// address. Unset, Dask's own settings apply.")
    retries: NonNegativeInt = Field(5, description="How often a job is tried again after it has lost its worker.")
    deadline_seconds: PositiveFloat | None = Field(
        None,
        description="How long a worker may take over one shard, reduce or evaluation before it is replaced. Unset, "
        "it is ten times the slowest so far and 5 minutes at least, 2 hours at first, and doubles after a miss, "
        "up to 8 hours.",
    )
    silence_seconds: float = Field(
        60.0, ge=1, description="How long a worker, or the holder of a lease, may be silent before it counts as dead."
    )
    when_busy: Literal["wait", "exit"] = Field(
        "wait", description="What to do while another process trains the same run, or retrains the same model."
    )
    loaders: NonNegativeInt = Field(
        1, description="For type torch, the processes that load items ahead of each replica. With 0, the worker does."
    )
    cache_gb: NonNegativeFloat = Field(
        10.0,
        description="How much of a remote store's rows and prepared data each machine keeps on its own disk. For type "
        "torch, all remote files must fit, unless the task sets stream_files.",
    )
    cache_dir: str | None = Field(
        None, description="The folder for that, on the workers' machines. Unset, it is ~/.cache/shardfit."
    )

    @property
    def is_remote(self) -> bool:
        """Whether the workers may be on other machines than the flow."""
        return bool(self.address or self.cluster)

    @property
    def wanted_resources(self) -> dict[str, float]:
        if self.resources is None:
            return {"GPU": 1} if self.address and self.device == "cuda" else {}
        return self.resources

    @model_validator(mode="after")
    def _leave_gpus_to_local_workers(self) -> Self:
        if self.gpus and (self.is_remote or self.engine == "inline"):
            raise ValueError("gpus does nothing without local workers. Remove it, and set CUDA_VISIBLE_DEVICES")
        return self

    @model_validator(mode="after")
    def _refuse_keys_of_another_place(self) -> Self:
        if self.address and self.cluster:
            raise ValueError("address joins a running cluster, and cluster starts one. Remove either")
        for key in ("resources", "tls"):
            if getattr(self, key) and not self.address:
                raise ValueError(f"{key} does nothing without address. Remove it, or name the cluster's scheduler")
        if self.tls and not str(self.address).startswith("tls://"):
            raise ValueError("tls is set, but address does not start with tls://. Write it as tls://HOST:PORT")
        return self
