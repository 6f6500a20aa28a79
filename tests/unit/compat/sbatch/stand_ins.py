"""Runs a batch script under bash, and the job that it was translated to, with programs that only record their calls."""

import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from phalanx.agent.node import software
from phalanx.agent.node.command import IN_SHELL
from phalanx.agent.node.environment import RESERVED
from phalanx.agent.platforms.slurm import variables
from phalanx.job import commands
from phalanx.record.folder import RunFolder
from phalanx.record.job import Job

PROGRAMS = {
    "python": r"""
        [ "$1" = -u ] && shift
        case "$1 $2" in
            "-m torch.distributed.run" | "-m accelerate.commands.launch") exec torchrun "${@:3}" ;;
            "-m torch.distributed.launch") STAND_IN_OLD=1 exec torchrun "${@:3}" ;;
        esac
        { printf '%s\0' "$PWD" "$@" $'\1'; env -0; printf '\2'; } >>"$STAND_IN_CALLS"
    """,
    "python3": 'exec python "$@"',
    "torchrun": r"""
        procs=1 nodes=1 module=
        while [[ $1 == -* ]]; do
            option=${1%%=*} value=${1#*=}
            case ${option//_/-} in
                -m | --module) module=-m ;;
                --use-env) STAND_IN_OLD= ;;
                --standalone | --multi-gpu) ;;
                *) [[ $1 == *=* ]] || { shift; value=$1; } ;;
            esac
            case ${option//_/-} in
                --nproc*) procs=${value/gpu/$SLURM_GPUS_ON_NODE} ;;
                --nnodes | --num-machines) nodes=$value ;;
                --num-processes) total=$value ;;
            esac
            shift
        done
        ((procs = ${total:-$((procs * nodes))} / nodes))
        for ((rank = 0; rank < procs; rank++)); do
            RANK=$((SLURM_NODEID * procs + rank)) WORLD_SIZE=$((nodes * procs)) \
                python $module "$1" ${STAND_IN_OLD:+--local-rank=$rank} "${@:2}"
        done
    """,
    "accelerate": 'exec torchrun "${@:2}"',
    "srun": r"""
        nodes=$SLURM_NNODES each=$SLURM_NTASKS_PER_NODE
        while [[ $1 == -* ]]; do
            case $1 in
                -N1 | --nodes=1) nodes=1 ;;
                --ntasks-per-node=*) each=${1#*=} ;;
                -w | --jobid | --container-image | --container-mounts | --container-workdir) shift ;;
            esac
            shift
        done
        for ((task = 0; task < nodes * each; task++)); do
            SLURM_PROCID=$task SLURM_NODEID=$((task / each)) SLURM_LOCALID=$((task % each)) "$@" || exit
        done
    """,
    "scontrol": "seq -f node%g 0 $((SLURM_NNODES - 1))",
    "hostname": "echo node$SLURM_NODEID",
    "module": "",
    "conda": "",
}


@dataclass
class Call:
    folder: str
    arguments: list[str]
    env: dict[str, str]


class StandIns:
    def __init__(self, scratch: Path, **more: str) -> None:
        self.scratch = scratch
        (scratch / "bin").mkdir()
        for name, text in (PROGRAMS | more).items():
            (scratch / "bin" / name).write_text(f"#!/bin/bash\n{text}\n")
            (scratch / "bin" / name).chmod(0o755)
        self.env = {
            "PATH": f"{scratch}/bin:/usr/bin:/bin",
            "HOME": str(scratch),
            "STAND_IN_CALLS": str(scratch / "calls"),
            "SLURM_JOB_ID": "7",
            "SLURM_JOBID": "7",
            "SLURM_JOB_NODELIST": "nodes",
        }

    def under_bash(self, script: Path, arguments: list[str], env: dict[str, str]) -> list[Call]:
        """`env` has the counts that sbatch would set."""
        first_task = dict.fromkeys(("SLURM_PROCID", "SLURM_NODEID", "SLURM_LOCALID"), "0")
        env = self.env | env | first_task | {"SLURM_SUBMIT_DIR": str(script.parent)}
        subprocess.run(["bash", script, *arguments], cwd=script.parent, env=env, capture_output=True, input=b"")
        return self._take_calls()

    def as_job(self, values: dict, folder: Path, env: dict[str, str]) -> list[Call]:
        """Do what the agents would, one process after another."""
        nodes, starts_ranks = values["nodes"], "launcher" not in values
        procs = values.get("procs_per_node") or values.get("gpus_per_node") or 1
        shape = {"launcher": values.get("launcher", "torch"), "procs_per_node": procs}
        job = Job([], **shape, slurm_variables=True, in_place=True, source_dir=str(folder))
        run = RunFolder(self.scratch)
        ready = []
        for node in range(nodes):
            own = {"NNODES": str(nodes), "NODE_RANK": str(node), "NPROC_PER_NODE": str(procs)}
            own |= {"PHALANX_RUN_DIR": str(self.scratch), "PWD": str(folder)}
            start = self.env | env | values.get("env", {}) | own
            start = variables.for_node(start, job, run, node, nodes, values.get("cpus_per_proc", 1))
            setup = software.enter_environment(values.get("environment")) + commands.strict(values.get("setup", ""))
            left = self._run([*IN_SHELL, f"eval {shlex.quote(setup)} >/dev/null; env -0"], folder, start)
            ready.append({name: value for name, value in _variables(left).items() if name not in RESERVED} | own)
        for node, shared in enumerate(ready):
            for local in range(procs if starts_ranks else 1):
                own = {"MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
                if starts_ranks:
                    rank = node * procs + local
                    own |= {"RANK": str(rank), "LOCAL_RANK": str(local), "WORLD_SIZE": str(nodes * procs)}
                    own |= variables.for_rank(shared, rank, local)
                self._run(commands.to_arguments(values["command"]), folder, shared | own)
        if "on_success" in values:
            env = {name: value for name, value in ready[0].items() if name not in RESERVED}
            self._run([*IN_SHELL, commands.strict(values["on_success"])], folder, env)
        return self._take_calls()

    def _run(self, command: list[str], folder: Path, env: dict[str, str]) -> str:
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, input="")
        assert done.returncode == 0, f"{command[-1]}\n{done.stderr}"
        return done.stdout

    def _take_calls(self) -> list[Call]:
        file = self.scratch / "calls"
        records = file.read_text().split("\2")[:-1] if file.exists() else []
        for each in [file, *self.scratch.glob(".batch-line-*")]:
            each.unlink(missing_ok=True)
        calls = []
        for words, _, env in (record.partition("\0\1\0") for record in records):
            folder, *arguments = words.split("\0")
            if arguments:  # A script is the same by its full path.
                arguments[0] = arguments[0].removeprefix(f"{folder}/")
            calls.append(Call(folder, arguments, _variables(env)))
        return calls


def _variables(text: str) -> dict[str, str]:
    return dict(each.partition("=")[::2] for each in text.split("\0") if each)
