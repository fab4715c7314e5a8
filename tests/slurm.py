"""A real Slurm of two nodes on this machine, in a network namespace of its own."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from support import isolated, started, wait_for

CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=2
NodeName=127.0.0.1 Port=17001 CPUs=2 RealMemory=8000 Gres=gpu:1
NodeName=127.0.0.2 Port=17002 CPUs=2 RealMemory=8000 Gres=gpu:1
PartitionName=work Nodes=ALL Default=YES State=UP
"""


@contextmanager
def cluster():
    """Yields the words that run a command on the login node."""
    if os.geteuid() or not shutil.which("slurmctld"):
        pytest.skip("this needs root, and Debian's slurm-wlm and munge")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "state").mkdir()
        (folder / "slurm.conf").write_text(
            CONFIG.format(folder=folder, host=socket.gethostname().split(".")[0])
        )
        # Slurm hands these out as GPUs, and torch cannot use them.
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null Flags=nvidia_gpu_env\n")
        (folder / "munge.key").write_bytes(os.urandom(64))
        holder = stack.enter_context(started(isolated(["touch", folder / "up"], ["sleep", "inf"])))
        wait_for((folder / "up").exists)
        inside = [
            "nsenter",
            f"--target={holder.pid}",
            "--net",
            "env",
            f"SLURM_CONF={folder}/slurm.conf",
        ]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log")]
        stack.enter_context(
            started(["munged", "-Ff", f"--socket={folder}/munge.socket", *files], **quiet)
        )
        wait_for((folder / "munge.socket").exists)
        for daemon in (["slurmctld"], ["slurmd", "-N", "127.0.0.1"], ["slurmd", "-N", "127.0.0.2"]):
            stack.enter_context(started([*inside, *daemon, "-D"], **quiet))

        def output(*command):
            return subprocess.run([*inside, *command], capture_output=True, text=True).stdout

        wait_for(lambda: output("sinfo", "-h", "-o", "%D %t") == "2 idle\n", 60, 0.3)
        try:
            yield inside
        finally:
            output("scancel", "--me")
            wait_for(lambda: not output("squeue", "-h"), 60, 0.3)
