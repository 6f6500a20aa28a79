"""Running and importing batch scripts, and naming targets, with no cluster at hand."""

import json
import os
import re
import sys

import pytest

SCRIPT = """
    #!/bin/bash
    #SBATCH -J rehearsal -N 2 --ntasks-per-node=8 --gpus=16 --cpus-per-gpu=16 -p big -t 1-0
    module load cuda
    export NCCL_SOCKET_IFNAME=bond0
    mkdir -p out
    TAG=job-$SLURM_NNODES
    srun python t.py "$TAG" "$@"
"""
TRAIN = """
    import os, sys
    from phalanx import train
    print(*(os.environ[name] for name in ("SLURM_PROCID", "RANK", "SLURM_NTASKS")), sys.argv[1:], os.listdir("out"))
"""


@pytest.mark.slow
def test_a_gpu_script_is_rehearsed_here_with_forked_ranks(user):
    user.write("t.py", TRAIN)
    job = user.run("--on", "local", "--cpu", "--procs-per-node", 2, user.write("s.sbatch", SCRIPT), "--", "--a b")
    assert job.printed(r"\| (\d.*)") == [f"{rank} {rank} 4 ['job-2', '--a b'] []" for rank in range(4)]
    assert (job.status()["name"], job.status()["history"][0]["forked"]) == ("rehearsal", True)


def test_an_imported_script_plans_as_the_script_does(user):
    user.write("t.py", "")
    imported = user.phalanx("import", user.write("s.sh", SCRIPT + "    echo done"))
    assert "looks wrong: s.sh, line 8" in imported.stderr
    user.write("job.yaml", imported.stdout)
    plans = [user.phalanx("run", name, "--cpu", "--dry-run", "--json").stdout for name in ("s.sh", "job.yaml")]
    assert json.loads(plans[0])["job"] == json.loads(plans[1])["job"]


def test_a_script_that_would_lose_a_step_is_imported_but_not_run(user):
    script = user.write("s.sbatch", SCRIPT + "    sbatch next.sh")
    assert "not translated: s.sbatch, line 8" in user.phalanx("import", script).stderr
    said = user.refused("run", script)
    assert ("s.sbatch, line 8" in said, "--as-is" in said) == (True, True)
    assert "--as-is changes nothing" in user.refused("run", "--as-is", "--nodes", 3, script)


def test_import_takes_the_scripts_options_without_a_double_dash(user):
    imported = user.phalanx("import", user.write("s.sh", SCRIPT), "a", "--b", "-lr=1", "--json", "--", "--nodes")
    assert json.loads(imported.stdout)["job"]["command"].endswith(" a --b -lr=1 --nodes")


def test_a_clusters_script_runs_here_in_the_folders_own_environment(user):
    script = """
        #SBATCH -N 2 --gres gpu:2
        source ~/no-such/.bashrc
        source /no-such/init/bash
        ml gcc
        scontrol update JobId=$SLURM_JOB_ID Comment=started
        export ALL=$(scontrol show hostnames)
        source own/bin/activate
        OUT=out-$(date +%N)-$RANDOM
        WORLD_SIZE=$((SLURM_NNODES * 2))
        srun bash -c "accelerate launch --num_machines 2 --num_processes $WORLD_SIZE t.py $OUT $WORLD_SIZE"
    """
    user.write("own/bin/activate", "export OWN=entered")
    user.write(".gitignore", "own/")
    os.symlink(sys.executable, user.project / "own/bin/python")
    user.write("t.py", "import os, sys; print('saw', os.environ['WORLD_SIZE'], os.environ['OWN'], *sys.argv[1:])")
    seen = user.run(user.write("s.sbatch", script), "--cpu", "--no-preload").printed(r"saw (.*)")
    assert (len(seen), len(set(seen))) == (4, 1)
    assert re.fullmatch(r"4 entered out-\d+-\d+ 4", seen[0])


@pytest.mark.parametrize(("training", "after", "code", "runs"), [(0, 0, 0, 1), (0, 3, 3, 1), (4, 0, 4, 0)])
def test_what_follows_the_training_runs_once_and_only_after_success(user, training, after, code, runs):
    script = f"""
        #SBATCH -N 2 --ntasks-per-node 2
        srun sh -c 'touch done-$SLURM_PROCID; exit {training}'
        echo after done-* > seen
        cat seen
        test {after} = 0 || exit {after}
    """
    job = user.run(user.write("s.sbatch", script), "--max-restarts", runs, code=code)
    assert job.printed(r"after (done.*)") == ["done-0 done-1 done-2 done-3"] * runs


def test_a_targets_defaults_fill_what_the_job_leaves_open(user):
    site = ["--partition", "a", "--account", "b", "--env", "X=1", "--env", "Y=1", "--sbatch=--exclusive"]
    user.phalanx("target", "add", "far", "--backend", "local", *site)
    plan = user.phalanx("run", "--on", "far", "--env", "Y=2", "--dry-run", "--json", user.write("t.py", "")).stdout
    assert json.loads(plan)["job"]["env"] == {"X": "1", "Y": "2"}
    assert "--force" in user.refused("target", "add", "far", "--backend", "local")
    assert "Did you mean far?" in user.refused("run", "--on", "farr", "t.py")
    user.phalanx("target", "rm", "far")
    assert "no target named far" in user.refused("target", "ls", "far")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("target add ../x --backend slurm", "cannot name a target"),
        ("target add x --backend pbs", "no backend named pbs"),
        ("target add x --backend slurm --host=-oProxyCommand=x", "is not a host"),
        ("target add x --backend slurm --run-root $SCRATCH/runs", "no colon or variable"),
        ("run --memory 64 t.py", "write 64G or 64M"),
        ("run --sbatch=--nodes=3 t.py", "use --nodes"),
        ("run --partition a\nb t.py", "one line"),
        ("import none.sbatch", "No such file"),
    ],
)
def test_bad_input(user, arguments, message):
    assert message in user.refused(*arguments.split(" "))
