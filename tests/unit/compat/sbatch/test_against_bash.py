"""A translated script must make the calls that it makes under bash: with its arguments, variables and folder."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from stand_ins import StandIns

from phalanx.compat.sbatch.notes import Severity
from phalanx.compat.sbatch.translate import translate
from phalanx.errors import PhalanxError

HEADER = "#!/bin/bash\n#SBATCH -N 2 --ntasks-per-node 1 --gpus-per-node 2 -c 6\n"
COUNTS = {"NNODES": 2, "NTASKS": 2, "NTASKS_PER_NODE": 1, "GPUS_PER_NODE": 2, "GPUS_ON_NODE": 2, "CPUS_PER_TASK": 6}
ARGUMENTS = ["x  y", "z"]
OUTER = {"OUTER": "o p"}
TORCHRUN = "torchrun --nnodes $SLURM_NNODES --nproc_per_node 2"


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    """Run a script both ways, and require the same calls. A refusal raises PhalanxError."""
    stand_ins, folder = StandIns(tmp_path_factory.mktemp("stand-ins")), tmp_path_factory.mktemp("project")
    (folder / "sub").mkdir()
    (folder / "one.txt").touch()
    (folder / "more.sh").write_text("A=sourced\nexport S='from  file'\n")

    def comparing(body):
        (folder / "s").write_text(f"{HEADER}{body}\n")
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            values, notes = translate(folder / "s", ARGUMENTS, env=OUTER)
        for note in notes.of(Severity.UNTRANSLATED):
            raise notes.refusal(note.line, note.text)
        counts = {f"SLURM_{name}": str(count) for name, count in COUNTS.items()}
        theirs, ours = (
            stand_ins.under_bash(folder / "s", ARGUMENTS, OUTER | counts),
            stand_ins.as_job(values, folder, OUTER),
        )
        # A variable that the command reads is exported too, so ours may have more.
        names = [name for name in "ABEFS" if theirs and name in theirs[0].env]
        seen = [
            [(call.folder, call.arguments, [*map(call.env.get, names)]) for call in calls] for calls in (theirs, ours)
        ]
        assert seen[0] == seen[1], values
        return theirs

    return comparing


FIRST = "$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)"
CASES = {
    "variables in variables": f'A=" \\\n -a 1 \\\n "\nB=" \\\n `pwd`/t.py \\\n $A \\\n $A"\n'
    f'srun bash -c "{TORCHRUN} $B"',
    "an outer variable is split where it is used": f'A=$OUTER\nsrun {TORCHRUN} t.py $A "$A"',
    "output is taken before a cd": f'A="--in $(ls | head -1) -v"\ncd sub\nsrun {TORCHRUN} t.py $A',
    "names that Phalanx has too": f"NNODES=$((SLURM_NNODES + 1))\nRANK=${{RANK:-16}}\nWORLD_SIZE=$((NNODES * 5))\n"
    f"srun {TORCHRUN} t.py $NNODES $RANK $WORLD_SIZE",
    "accelerate with a sum": "WORLD_SIZE=$(expr $SLURM_NNODES \\* 2)\n"
    "srun accelerate launch --num_machines 2 --num_processes $WORLD_SIZE t.py",
    "an exported launcher": f'L="{TORCHRUN} --rdzv_endpoint {FIRST} --node_rank \\$SLURM_PROCID"\n'
    'export CMD="$L t.py"\nsrun bash -c "$CMD"',
    "a launcher that the task expands": f"export L=\"{TORCHRUN}\"\nA=hidden\nsrun bash -c '$L t.py $A $SLURM_PROCID'",
    "the first node": f"export E={FIRST}\nF=$(hostname)\nsrun {TORCHRUN} t.py tcp://$E:1 $F",
    "the tasks' counts": f"A=$((SLURM_NTASKS * SLURM_GPUS_PER_NODE))\nsrun {TORCHRUN} t.py $A $SLURM_CPUS_PER_TASK",
    "a task's number outside srun": f"srun {TORCHRUN} t.py $SLURM_PROCID",
    "a function that assigns": f"f() {{ A=2; }}\nA=1\nf\nsrun {TORCHRUN} t.py $A",
    "an array built by tests": f'A=(a)\nif [ -d sub ]; then A+=("b c"); fi\nsrun {TORCHRUN} t.py "${{A[@]}}"',
    "options in a loop": f'while [ $# -gt 1 ]; do A=$1; shift; done\nsrun {TORCHRUN} t.py "$A" "$@"',
    "quotes that only the inner shell reads": f'[ -d sub ] && A="-p \'a|b c\'"\nsrun bash -c "{TORCHRUN} t.py $A"',
    "an exported variable set again": f"export E=1\nE=2\nmkdir -p sub\nexport F=1\nF=3 srun {TORCHRUN} t.py",
    "a question that fails": f"A=$(ls none/* | head -1)\nls none\nif [ $? != 0 ]; then B=no; fi\n"
    f"srun {TORCHRUN} t.py $A $B",
    "an srun option behind a test": f'R=""\nif [ -d /none ]; then R="--auto-resume=1"; fi\nsrun $R -l {TORCHRUN} t.py',
    "a launcher's options in an unknown variable": '[ -d sub ] && A="--nnodes 2 --nproc_per_node 2"\n'
    "srun torchrun $A t.py",
    "an argument that names a launcher": "srun --ntasks-per-node=2 python t.py --strategy deepspeed",
    "work after the training": f'A="a  b"\nf() {{ python after.py "$A" "$1"; }}\ncd sub\nsrun {TORCHRUN} t.py &\n'
    'wait $!\nf "$2"',
    "a variable that a sourced file exported": f"source more.sh\nS=new\nexport A\nsrun {TORCHRUN} t.py",
    "work chained to the training": f"srun {TORCHRUN} t.py && python after.py || echo failed",
    "what prepares runs once": f"python prepare.py\nsrun -N1 -n1 python download.py\nsrun {TORCHRUN} t.py",
    "lines after an exit": f"srun {TORCHRUN} t.py\nexit\npython old.py",
}


@pytest.mark.parametrize("body", CASES.values(), ids=CASES)
def test_scripts_that_are_easy_to_misread(compare, body):
    assert len(compare(body)) >= 4


PIECES = st.sampled_from(
    [
        *("a", "-b=", '"c  d"', "'$e'", "\\ ", "''", '"\\$."', "*.txt", "~/h", "'i \"j\"'", '" \\\n k"'),
        *("$A", '"$A"', "${B}l", '"$B m"', "$E", "${A:-n}", '"${NONE:-o p}"', "${B#a}", "$OUTER", '"$OUTER"'),
        *("$1", '"$@"', '"${@:2}"', "$#", '"${L[@]}"', "${L[@]}", "$(echo q  r)", '"`pwd`"', "$((N + 1))"),
        *("$SLURM_NTASKS", "$WORLD_SIZE", "$H", "$L"),
    ]
)
WORD = st.lists(PIECES, min_size=1, max_size=3).map("".join)
WORDS = st.lists(st.one_of(WORD, WORD, st.just("-{f,g}$OUTER")), max_size=3).map(" ".join)
STATEMENTS = st.one_of(
    st.builds(
        str.format,
        st.sampled_from(
            [
                *("A={}", "B={}", "A+={}", "export E={}", "E={}", "export F={} B=b", "WORLD_SIZE={}", "L=(s {})"),
                *(
                    "L+=({})",
                    "L=({})",
                    "if [ -d sub ]; then A={}; fi",
                    "[ -d none ] || B={}",
                    "f() {{ B={}; }}; f",
                    "echo {}",
                ),
            ]
        ),
        WORD,
    ),
    st.sampled_from(
        [
            *("N=3", "((N += 2))", "cd ./sub || cd ..", "shift", "unset A", "source more.sh || true", "module load m"),
            *(f"H={FIRST}", "export A", ': "${B:=t u}"', "set -- v 'w x'"),
        ]
    ),
)
LAUNCHES = st.sampled_from(
    [
        f"srun {TORCHRUN} t.py {{}}",
        "srun --ntasks-per-node=2 python t.py {}",
        f"F={{0}}; srun {TORCHRUN} t.py\npython after.py {{0}}",
        f'C={{0}}\nsrun bash -c "{TORCHRUN} t.py $C"',
        f"export C={{0}}\nsrun bash -c '{TORCHRUN} t.py $C \"$E\" $B'",
        f'C="{TORCHRUN} t.py "{{0}}\nsrun $C',
    ]
)


@st.composite
def scripts(draw):
    launch = draw(LAUNCHES)
    statements = draw(st.lists(STATEMENTS, max_size=6))
    if "bash -c '" in launch:  # Which variables a sourced file exports to the task's shell cannot be known.
        statements = [each for each in statements if "source" not in each]
    return "\n".join([*statements, launch.format(draw(WORD if "{0}" in launch else WORDS))])


def check(compare, body):
    try:
        compare(body)
    except PhalanxError:
        assume(False)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(scripts())
def test_generated_scripts(compare, body):
    check(compare, body)


@pytest.mark.slow
@settings(max_examples=200, deadline=None, derandomize=True)
@given(scripts())
def test_more_generated_scripts(compare, body):
    check(compare, body)
