"""A job reads what `python train.py` would read in its folder, or the user is told what differs."""

import json
import os
import subprocess
import tarfile

import pytest

LARGE = 5 * 2**20
QUESTIONS = """
    git diff HEAD
    git rev-parse HEAD; git branch --show-current; git describe --tags --dirty; git log --format=%s
    git status --porcelain; git diff; git diff --cached; git rev-list --count HEAD
"""


def warnings(job):
    return "\n".join(line for line in job.stderr.splitlines() if "warning" in line)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_ignored_inputs_are_there_and_old_outputs_are_not(user):
    user.write(".gitignore", "*.bin\n*.pt\n.env\nconf/local/\nlogs/\nout/\ntrial/\n")
    user.write("conf/local/site.yaml", "site")
    user.write(".env", "TOKEN=dummy-value")
    for old in ("logs/old.txt", "out/ckpt.pt", "snapshot.pt", "trial/model.pt", "trial/args.txt"):
        user.write(old, "old")
    user.write("base.pt", "base")
    user.write("sets/a/train.bin", "x" * LARGE)
    script = """
        import os, sys
        print(*(open(name).read(20) for name in ("conf/local/site.yaml", ".env", "sets/a/train.bin", sys.argv[2])))
        print(os.listdir("logs"), os.listdir("out"), os.listdir("trial"), os.path.exists("snapshot.pt"))
    """
    job = user.run(user.write("t.py", script), "--init", "base.pt")
    assert job.logs("--rank", 0) == f"site TOKEN=dummy-value {'x' * 20} base\n[] [] [] False\n"
    assert "the job starts without out/, snapshot.pt, trial/" in warnings(job)
    assert "--link out" in warnings(job)
    archive = job.folder.launch(1).code_archive
    assert archive.stat().st_size < LARGE
    assert b"dummy-value" not in archive.read_bytes()


@pytest.mark.slow
def test_writing_over_a_linked_input_leaves_the_users_file(user):
    user.write(".gitignore", "*.bin\n*.pt\n")
    for name in ("a.bin", "b.bin", "features.pt", "asked.bin"):
        user.write(name, "x" * LARGE)
    script = """
        import torch
        for name, mode in ("a.bin", "w"), ("b.bin", "a"), ("asked.bin", "w"):
            open(name, mode).write("new")
        torch.save(1, "features.pt")
    """
    user.write("t.py", script)
    before = contents(user.project)
    job = user.run("--link", "asked.bin", "t.py")
    assert contents(user.project) == before | {user.project / "asked.bin": b"new"}
    assert [(job.work_dir / name).stat().st_size for name in ("a.bin", "b.bin")] == [3, LARGE + 3]


@pytest.mark.slow
def test_large_and_crowded_inputs_are_linked_rather_than_copied(user):
    user.write(".gitignore", "*.jpg\nshards/\n")
    for number in range(5001):
        user.write(f"photos/cats/{number}.jpg", "")
        user.write(f"shards/{number}", "")
    with (user.project / "table.npy").open("wb") as file:
        file.truncate(2**31)
    job = user.run("--", "ls", "photos/cats/7.jpg", "shards/7", "table.npy")
    assert "photos/, shards/ has too many files to copy, so it is linked: what the job writes" in warnings(job)
    with tarfile.open(job.folder.launch(1).code_archive) as archive:
        assert [each.name for each in archive if each.issym()] == ["table.npy", "photos", "shards"]


def test_ignored_links_lead_to_their_disk_and_each_run_has_its_own_outputs_there(user):
    disk = user.folder / "big disk"
    (disk / "out").mkdir(parents=True)
    (disk / "rows").write_text("rows")
    (disk / "out/last.pt").write_text("another run's")
    (user.project / "scratch").symlink_to(disk)
    (user.project / "outputs").symlink_to(disk / "out")
    user.write(".gitignore", "scratch\noutputs\n")
    job = user.run("--", "cat scratch/rows && ls outputs && touch outputs/new.pt")
    assert job.stdout == "[rank 0] rows\n"
    assert "--link outputs" in warnings(job)
    user.phalanx("rm", job.id)
    assert (disk / "out" / job.id / "new.pt").exists()


def test_paths_out_of_the_folder_lead_where_they_do_in_a_shell_or_are_warned_of(user):
    for name in ("tables/rows", "common/vocab", "results/old", "checkpoints/last.pt"):
        user.write(f"../{name}", name)
    script = """
        import os, sys
        print(open(sys.argv[1]).read(), open("../common/vocab").read())
        os.mkdir(sys.argv[3])
        for folder in sys.argv[2:4]:
            open(f"{folder}/score", "w")
    """
    job = user.run(user.write("t.py", script), "../tables/rows", "../results", "../fresh", "--from=../checkpoints")
    assert job.stdout == "[rank 0] tables/rows common/vocab\n"
    assert "../fresh does not exist" in warnings(job)
    assert "../checkpoints lies outside" in warnings(job)
    user.phalanx("pull", job.id, "pulled")
    user.phalanx("rm", job.id)
    assert (user.project / "pulled/phalanx-run/fresh/score").exists()
    assert (user.folder / "results/score").exists()


def test_git_answers_in_the_work_folder_as_it_did_at_submission(user):
    for name in ("a", "b", "gone", "held back"):
        user.write(name, "first\n")
    user.write(".phalanxignore", "held back\n")
    user.commit("first")
    user.git("tag", "-am", "v1", "v1")
    user.git("commit", "--allow-empty", "-m", "second")
    user.git("remote", "add", "origin", "https://me:dummy-token@localhost/r.git")
    user.write("a", "edited\n")
    user.git("add", user.write("b", "staged\n"))
    user.write("new", "")
    (user.project / "gone").unlink()
    expected = subprocess.check_output(QUESTIONS, shell=True, cwd=user.project, text=True)
    os.utime(user.project / "held back", (0, 0))
    before = contents(user.project)
    job = user.run("--", "true")
    assert contents(user.project) == before
    user.git("commit", "-am", "later")
    assert subprocess.check_output(QUESTIONS, shell=True, cwd=job.work_dir, text=True) == expected
    assert "dummy-token" not in (job.work_dir / ".git/config").read_text()
    commit = user.git("rev-parse", "HEAD^")
    assert f"{commit} on main, with 3 edited and 1 untracked" in user.phalanx("status", job.id).stdout
    assert "+edited" in user.phalanx("status", job.id, "--diff").stdout


def test_git_answers_below_the_top_of_a_repository_and_follows_new_code(user):
    user.write("top", "first")
    user.write("sub/go.sh", "git log -1 --format=%s; git status --porcelain; exit 3")
    user.commit("first")
    user.write("top", "edited")
    first = user.phalanx("run", "--json", "--", "bash", "go.sh", cwd=user.project / "sub", code=3)
    assert "[rank 0] first\n[rank 0] M  top\n" in first.stderr
    user.git("commit", "-am", "second")
    assert user.phalanx("resume", json.loads(first.stdout)["id"], "--update-code", code=3).stdout == "[rank 0] second\n"


def test_why_names_a_file_or_module_that_was_left_out(user):
    user.write(".phalanxignore", "helpers/\n")
    user.write(".gitignore", "out/\n")
    user.write("helpers/__init__.py", "")
    user.write("out/ckpt.pt", "")
    job = user.run(user.write("t.py", "import helpers, os; open(os.path.abspath('out/ckpt.pt'))"), code=1)
    assert f"helpers is in your folder, and was left out of the run's copy. `phalanx resume {job.id}" in job.why()
    user.phalanx("resume", job.id, "--link", "helpers", code=1)
    assert f"`phalanx resume {job.id} --link out`" in job.why()
    user.phalanx("resume", job.id, "--link", "out")


def test_in_place_the_ranks_start_in_the_users_folder_and_rm_leaves_it(user):
    user.write(".gitignore", "*.pt\n")
    user.write("last.pt", "old")
    user.write("t.py", "import os; print(os.getcwd(), os.environ['PWD'], open('last.pt').read()); open('new', 'w')")
    job = user.run("--in-place", "--nodes", 2, "t.py")
    assert job.logs("--rank", 1) == f"{user.project} {user.project} old\n"
    assert job.status()["work_dir"] == str(user.project)
    assert not job.folder.launch(1).code_archive.exists()
    user.phalanx("rm", job.id)
    assert sorted(path.name for path in user.project.iterdir()) == [".gitignore", "last.pt", "new", "t.py"]
    assert "--link cannot apply" in user.refused("run", "--in-place", "--link", "last.pt", "t.py")


def test_code_from_another_run_keeps_its_commit_its_links_and_their_guard(user):
    user.write(".gitignore", "*.bin\n.env\nloop\n")
    user.write("t.py", "print(open('.env').read()); open('a.bin', 'w')")
    user.write("prod.env", "A=first")
    user.commit("first")
    user.write(".env", "B=1")
    user.write("a.bin", "x" * LARGE)
    user.write("prod.env", "A=dummy-value")
    (user.project / "loop").symlink_to("loop")
    first = user.run("--", "true")
    assert "dummy-value" not in user.phalanx("status", first.id, "--diff").stdout
    job = user.run("--code", f"run:{first.id}", "t.py")
    assert (job.stdout, job.status()["commit"]) == ("[rank 0] B=1\n", user.git("rev-parse", "HEAD"))
    assert (user.project / "a.bin").stat().st_size == LARGE


def test_what_the_command_writes_is_not_linked_and_a_script_makes_its_own_folders(user):
    user.write(".gitignore", "*.csv\ncheckpoints/\n")
    user.write("preds.csv", "x" * LARGE)
    user.write("checkpoints/last.pt", "")
    user.write("t.py", "import os; os.mkdir('checkpoints')")
    user.run("--", "t.py >preds.csv")
    assert (user.project / "preds.csv").stat().st_size == LARGE


def test_a_binary_file_counts_as_edited_only_if_its_content_changed(user):
    for name in ("touched.png", "edited.png"):
        (user.project / name).write_bytes(b"\0old")
    user.commit("Pictures")
    os.utime(user.project / "touched.png", (1, 1))
    (user.project / "edited.png").write_bytes(b"\0new")
    assert user.run("--", "true").status()["git"]["changed"] == ["edited.png"]
