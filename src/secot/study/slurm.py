"""A study's steps as dependent Slurm jobs, which save on the warning signal and requeue."""

import shlex
import shutil
import subprocess
from collections.abc import Sequence

from secot.errors import UserError
from secot.files import atomic, stable_hash
from secot.study.steps import Step

_RANK, _HOST, _PORT = "@rank@", "@host@", "@port@"
_SCRIPT = """\
#!/bin/bash
export SECOT_STOP_FILE={stop_file}
rm -f "$SECOT_STOP_FILE"
# A trainer sees the file, saves and ends. Other steps save as they go, and are simply ended.
trap 'touch "$SECOT_STOP_FILE"; {on_warning}' USR1
{prologue}{command} &
step=$!
while kill -0 $step 2>/dev/null; do wait $step; done
wait $step
status=$?
if [[ $status != 0 && -e $SECOT_STOP_FILE && ${{SLURM_RESTART_COUNT:-0}} -lt 50 ]]; then
    scontrol requeue "$SLURM_JOB_ID" && sleep 60
fi
exit $status
"""
_RENDEZVOUS = """\
export host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export port=$((20000 + SLURM_JOB_ID % 10000))
"""


def job_script(step: Step) -> str:
    variables = {_RANK: '"$SLURM_NODEID"', _HOST: '"$host"', _PORT: '"$port"'}
    options = ["--main_process_port", _PORT]
    several = step.trains and step.resources.nodes > 1
    options += ["--machine_rank", _RANK, "--main_process_ip", _HOST] if several else []
    command = " ".join(variables.get(word) or shlex.quote(word) for word in step.command(*options))
    if several:
        command = f"srun --ntasks-per-node=1 --kill-on-bad-exit bash -c {shlex.quote(command)}"
    return _SCRIPT.format(
        stop_file=shlex.quote(str(step.file("stop"))),
        on_warning=":" if step.trains else "kill $step",
        prologue=_RENDEZVOUS if step.trains else "",
        command=command,
    )


def job_name(step: Step) -> str:
    return f"secot-{step.kind}-{stable_hash(step.folder):x}"


def sbatch_command(step: Step, after: Sequence[str]) -> list[str]:
    wanted = step.resources
    options = {
        "job-name": job_name(step),
        "output": str(step.file("log")).replace("%", "%%"),
        "open-mode": "append",
        "signal": f"B:USR1@{wanted.warning_seconds}",
        "dependency": after and ":".join(["afterok", *after]),
        "kill-on-invalid-dep": "yes",
        "account": wanted.account,
        "partition": wanted.partition,
        "time": wanted.time,
        "nodes": wanted.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": wanted.gpus,
        "cpus-per-task": wanted.cpus,
        "mem": wanted.memory,
    }
    flags = [f"--{key}={value}" for key, value in options.items() if value]
    return ["sbatch", "--parsable", "--requeue", *flags, *wanted.sbatch, str(step.file("sbatch"))]


def _slurm(*command: str) -> str:
    if not shutil.which(command[0]):
        raise UserError(f"{command[0]} is not on PATH; --slurm needs a Slurm login node")
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise UserError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout.strip()


def live_jobs() -> dict[str, tuple[str, str]]:
    """The id and state of each of the user's queued or running jobs, by name."""
    lines = _slurm("squeue", "--me", "--noheader", "--format=%i %T %j").splitlines()
    jobs = (line.split(maxsplit=2) for line in lines)
    return {job[-1]: (job[0], job[1].lower()) for job in jobs}


def submit(steps: Sequence[Step]) -> None:
    """Submit what is neither queued nor running, and again whatever waits for such a step."""
    live = live_jobs()
    ids: dict[Step, str] = {}
    fresh: set[Step] = set()
    for step in steps:
        job, state = live.get(job_name(step), ("", "completing"))
        if state != "completing" and fresh.isdisjoint(step.needs):
            ids[step] = job
            continue
        if step.state == "complete":  # It ended while we looked.
            continue
        if state == "pending":
            _slurm("scancel", job)
        with atomic(step.file("sbatch")) as file:
            file.write(job_script(step))
        after = [ids[need] for need in step.needs if need in ids]
        ids[step] = _slurm(*sbatch_command(step, after)).partition(";")[0]
        fresh.add(step)
        print(f"job {ids[step]}: {step.link}")
