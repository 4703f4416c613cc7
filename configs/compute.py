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
        "dask", description="dask uses worker processes; inline uses the flow's own."
    )
    workers: PositiveInt | None = Field(
        None, description="Workers to start. Unset, one per replica, as cores or GPUs allow."
    )
    address: str | None = Field(None, description="The scheduler of a running Dask cluster.")
    cluster: ClusterConfig | None = Field(
        None,
        description="A Dask cluster to start: its `class`, such as dask_jobqueue:SLURMCluster, its `options`, and "
        "`wait_minutes` (60) for a worker.",
    )
    threads: PositiveInt = Field(1, description="PyTorch threads per worker. It can change the weights' last bits.")
    device: Device = Field(
        "auto", description="cpu, cuda or mps. auto takes cuda if present; with address, only if resources has GPU."
    )
    gpus: tuple[NonNegativeInt, ...] | None = Field(
        None, min_length=1, description="The CUDA devices of local workers. Unset, all."
    )
    route: Route = Field(
        "auto",
        description="How allreduce exchanges gradients. direct uses NCCL, shared memory or gloo. auto tries direct, "
        "then store.",
    )

    deterministic: bool = Field(True, description="On CUDA, use only kernels that repeat bit for bit.")
    resources: dict[str, PositiveFloat] | None = Field(
        None, description="Dask resources that workers must offer. Unset, {GPU: 1} with device cuda."
    )
    tls: TlsConfig | None = Field(
        None, description="The ca, cert and key for a tls:// address. Unset, Dask's settings."
    )
    retries: NonNegativeInt = Field(5, description="Retries of a job that loses its worker.")
    deadline_seconds: PositiveFloat | None = Field(
        None,
        description="A job's time before its worker is replaced. Unset, 2 hours, then ten times the slowest job, from "
        "5 minutes; misses double it, up to 8 hours.",
    )
    silence_seconds: float = Field(
        60.0, ge=1, description="Silence after which a worker or lease holder counts as dead."
    )
    when_busy: Literal["wait", "exit"] = Field(
        "wait", description="Whether to wait or exit while another process has the run or model."
    )
    loaders: NonNegativeInt = Field(1, description="For type torch, loader processes per replica. It may be 0.")
    cache_gb: NonNegativeFloat = Field(
        10.0, description="Each machine's disk cache of a remote store. Type torch's files must fit, unless streamed."
    )
    cache_dir: str | None = Field(None, description="The cache's folder. Unset, ~/.cache/shardfit.")

    @property
    def is_remote(self) -> bool:
        """Whether the workers may be on other machines than the flow."""
        return bool(self.address or self.cluster)

    @property
    def wanted_resources(self) -> dict[str, float]:
        """The Dask resources that a worker must offer, with the default filled in."""
        if self.resources is not None:
            return self.resources
        if self.address and self.device == "cuda":
            return {"GPU": 1}
        return {}

    @model_validator(mode="after")
    def _leave_gpus_to_local_workers(self) -> Self:
        """Refuse `gpus` where the run starts no worker processes on this machine."""
        if self.gpus and (self.is_remote or self.engine == "inline"):
            raise ValueError("gpus does nothing without local workers. Remove it, and set CUDA_VISIBLE_DEVICES")
        return self

    @model_validator(mode="after")
    def _check_cluster_keys(self) -> Self:
        """Refuse address beside cluster, and keys that need an address without one."""
        if self.address and self.cluster:
            raise ValueError("address joins a running cluster, and cluster starts one. Remove either")
        for key in ("resources", "tls"):
            if getattr(self, key) and not self.address:
                raise ValueError(f"{key} does nothing without address. Remove it, or name the cluster's scheduler")
        if self.tls and not str(self.address).startswith("tls://"):
            raise ValueError("tls is set, but address does not start with tls://. Write it as tls://HOST:PORT")
        return self
