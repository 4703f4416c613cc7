"""A real SLURM with one node. It asks for no password, so it runs only where there is no network but loopback."""

import socket
import subprocess
from contextlib import contextmanager

from servers import Processes, eventually

_SETTINGS = """
ClusterName=test
SlurmctldHost=localhost
AuthType=auth/none
CredType=cred/none
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
KillWait=5
ReturnToService=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=localhost CPUs=16 RealMemory=65536 State=UNKNOWN
PartitionName=gpu Nodes=localhost Default=YES State=UP
PartitionName=short Nodes=localhost MaxTime=1 State=UP
PartitionName=closed Nodes=localhost State=DOWN
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.split()


def jobs(states):
    """The numbers of the jobs in these states."""
    return slurm("squeue", "--noheader", "--format=%i", f"--states={states}")


def live_jobs():
    return jobs("PENDING,RUNNING,COMPLETING")


@contextmanager
def running_slurm(folder, monkeypatch):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run these tests with `make slurm`."
    socket.sethostname("localhost")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # SLURM resolves names only on a machine that has an address besides 127.0.0.1.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    for name in ("state", "spool"):
        (folder / name).mkdir()
    (folder / "slurm.conf").write_text(_SETTINGS.format(folder=folder))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    with Processes(folder) as processes:
        processes.start("slurmctld", "/usr/sbin/slurmctld", "-D")
        processes.start("slurmd", "/usr/sbin/slurmd", "-D")
        is_up = eventually(lambda: "idle" in slurm("sinfo", "--noheader", "--format=%t"), 60, pause=0.5)
        assert is_up, processes.log_of("slurmctld") + processes.log_of("slurmd")
        try:
            yield
        finally:
            if left := live_jobs():
                slurm("scancel", *left)
                eventually(lambda: not live_jobs())
