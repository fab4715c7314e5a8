"""A study's steps as dependent Slurm jobs, which stop before their time limit and requeue."""

import math
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence

from secot.errors import UserError
from secot.files import atomic, stable_hash
from secot.progress import PROGRESS_FILE
from secot.records.folders import skip_mark
from secot.stopping import STOP_AT_STEP
from secot.study.steps import Step

_RANK, _HOST, _PORT = "@rank@", "@host@", "@port@"
_LEAST_WARNING_SECONDS = 300
_REQUEUE_SECONDS = 45
_SCRIPT = """\
#!/bin/bash
{skip}export SECOT_STOP_FILE={stop_file}
export {progress_variable}={progress_file}
rm -f "$SECOT_STOP_FILE" {progress_file}
# On the warning, the step sees the file, saves and ends. If it cannot do so in time, it is
# requeued all the same, and goes on from its last save.
trap 'touch "$SECOT_STOP_FILE"; deadline=$((SECONDS + {grace}))' USR1
{prologue}{command} &
step=$!
while kill -0 $step 2>/dev/null && ((SECONDS < ${{deadline:-SECONDS + 1}})); do sleep 0.2; done
if kill -0 $step 2>/dev/null; then status=75; else wait $step; status=$?; fi
if [[ $status != 0 && -e $SECOT_STOP_FILE && ${{SLURM_RESTART_COUNT:-0}} -lt 50 ]]; then
    scontrol requeue "$SLURM_JOB_ID" && sleep 60
fi
exit $status
"""
_RENDEZVOUS = """\
export host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export port=$((20000 + SLURM_JOB_ID % 10000))
"""


def warning_seconds(step: Step, stop_seconds: float) -> int:
    """How long before its limit a job is warned: twice the estimated time to stop and save."""
    given, limit = step.resources.warning_seconds, step.resources.seconds
    needed = max(_LEAST_WARNING_SECONDS, math.ceil(2 * stop_seconds) + _REQUEUE_SECONDS)
    if given is None and stop_seconds + _REQUEUE_SECONDS <= limit / 2:
        return int(min(needed, limit / 2))
    # Slurm may warn a minute early, and a job that is warned at once gets nowhere.
    if given is None or given + 60 >= limit:
        raise UserError(
            f"{step.link}: it takes about {given or needed} seconds to stop and save, which leaves "
            f"too little of the time limit {step.resources.time}; raise cluster.time"
        )
    return given


def job_script(step: Step, warning: int) -> str:
    variables = {_RANK: '"$SLURM_NODEID"', _HOST: '"$host"', _PORT: '"$port"'}
    options = ["--main_process_port", _PORT]
    several = step.trains and step.resources.nodes > 1
    options += ["--machine_rank", _RANK, "--main_process_ip", _HOST] if several else []
    command = " ".join(variables.get(word) or shlex.quote(word) for word in step.command(*options))
    if several:
        # In Slurm 22.05, srun does not take the job's CPUs per task, and would get one.
        cpus = f"--cpus-per-task={step.resources.cpus} " if step.resources.cpus else ""
        command = (
            f"srun --ntasks-per-node=1 {cpus}--kill-on-bad-exit bash -c {shlex.quote(command)}"
        )
    if step.tries_resume:
        # Only a run that has resumed gets past step 1, so a save that fails cannot pass unseen.
        command = f"( export {STOP_AT_STEP}=1; {command} || {command} )"
    condition, mark = (shlex.quote(str(p)) for p in (step.condition, skip_mark(step.folder)))
    return _SCRIPT.format(
        skip=f"[[ -e {condition} ]] || exec touch {mark}\n" if step.condition else "",
        stop_file=shlex.quote(str(step.file("stop"))),
        progress_variable=PROGRESS_FILE,
        progress_file=shlex.quote(str(step.file("progress"))),
        grace=max(warning - _REQUEUE_SECONDS, warning // 2),
        prologue=_RENDEZVOUS if step.trains else "",
        command=command,
    )


def job_name(step: Step) -> str:
    return f"secot-{step.kind}-{stable_hash(step.folder):x}"


def sbatch_command(step: Step, after: Sequence[str], warning: int) -> list[str]:
    wanted = step.resources
    options = {
        "job-name": job_name(step),
        "output": str(step.file("log")).replace("%", "%%"),
        "open-mode": "append",
        "signal": f"B:USR1@{warning}",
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


def submit(warnings: Mapping[Step, int]) -> None:
    """Submit what is neither queued nor running, and again whatever waits for such a step.

    `warnings` has each step, after those that it needs, with its `warning_seconds`.
    """
    live = live_jobs()
    ids: dict[Step, str] = {}
    fresh: set[Step] = set()
    for step, warning in warnings.items():
        job, state = live.get(job_name(step), ("", "completing"))
        if state != "completing" and fresh.isdisjoint(step.needs):
            ids[step] = job
            continue
        if step.is_done:  # It ended while we looked.
            continue
        if state == "pending":
            _slurm("scancel", job)
        with atomic(step.file("sbatch")) as file:
            file.write(job_script(step, warning))
        after = [ids[need] for need in step.needs if need in ids]
        ids[step] = _slurm(*sbatch_command(step, after, warning)).partition(";")[0]
        fresh.add(step)
        print(f"job {ids[step]}: {step.link}")
    print("the same command with --status shows how far each step is")
