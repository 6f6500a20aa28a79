"""What travels with a job, and what stays."""

import os
import subprocess
import sys

from phalanx.storage import snapshot


def git(folder, *args):
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "protocol.file.allow=always"]
    subprocess.run(["git", *settings, *args], cwd=folder, check=True, capture_output=True)


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_edits_new_files_and_submodules_travel_and_old_outputs_do_not(user):
    library = user.folder / "library"
    library.mkdir()
    (library / "ops.py").write_text("")
    for args in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git(library, *args)
    user.write("train.py", "print('committed')")
    user.write("kept.log", "")
    user.write(".gitignore", "checkpoints/\n*.log\n")
    for args in (["init"], ["submodule", "add", library, "vendor"], ["add", "-f", "."], ["commit", "-m", "first"]):
        git(user.project, *args)
    user.write("train.py", "print('edited')")
    user.write(".phalanxignore", "\ufeffnotes.txt\r\n")
    for name in ("new.py", "checkpoints/old.pt", "debug.log", "notes.txt", "env/pyvenv.cfg"):
        user.write(name, "")
    job = user.run("train.py")
    assert job.stdout == "[rank 0] edited\n"
    assert [name for name in files_in(job.work_dir) if not name.startswith(".git/")] == [
        *(".gitignore", ".gitmodules", ".phalanxignore", "kept.log", "new.py", "train.py", "vendor/ops.py")
    ]
    assert "code 7 files" in job.stderr
    assert "left out checkpoints/, debug.log, env/, notes.txt" in job.stderr


def test_code_is_frozen_at_submission_even_when_it_is_installed_editable(user):
    other = user.folder / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", other], check=True)
    (next(other.glob("lib/*/site-packages")) / "editable.pth").write_text(str(user.project / "src"))
    user.env["PATH"] = f"{other}/bin:{user.env['PATH']}"
    user.write("src/mylib/__init__.py", "VALUE = 'original'")
    user.write("sibling.py", "VALUE = 'original'")
    user.write("train.py", "import mylib, os, sibling; print(mylib.VALUE, sibling.VALUE); exit(os.environ['PHALANX_ATTEMPT'] == '1')")  # fmt: skip  # noqa: E501
    job = user.start("--max-restarts", 1, "--setup", "until [ -e go ]; do sleep 0.02; done", "train.py")
    user.write("src/mylib/__init__.py", "VALUE = 'edited later'")
    user.write("sibling.py", "VALUE = 'edited later'")
    job.release()
    assert job.wait()["attempts"] == 2
    assert job.logs("--rank", 0) == "original original\n" * 2


def test_outputs_land_in_the_work_dir_and_the_summary_says_so(user):
    job = user.run(user.write("train.py", "open('model.pt', 'w').write('weights')"))
    assert (job.work_dir / "model.pt").read_text() == "weights"
    assert job.status()["work_dir"] == str(job.work_dir)
    assert files_in(user.project) == ["train.py"]
    assert str(job.work_dir) in job.stderr
    assert "model.pt" in job.stderr


def test_left_out_data_and_named_paths_are_linked_and_rm_follows_no_link(user):
    user.write(".gitignore", "data/\ncheckpoints/\n")
    user.write("data/rows", "rows")
    user.write("checkpoints/last.pt", "another run's")
    (corpus := user.folder / "corpus").mkdir()
    (corpus / "text").write_text("text")
    script = user.write("t.py", "import os; print(open('data/rows').read(), open('in/corpus/text').read())")
    job = user.run("--link", f"in/corpus={corpus}", script)
    assert job.stdout == "[rank 0] rows text\n"
    assert os.listdir(job.work_dir / "checkpoints") == []
    user.phalanx("rm", job.id)
    assert not job.folder.path.exists()
    assert (user.project / "data/rows").exists()
    assert (corpus / "text").exists()


def test_an_oversized_snapshot_is_refused_with_its_largest_paths(user):
    user.write("runs/old/notes", "")
    with (user.project / "runs/old/model.bin").open("wb") as file:
        file.truncate(2 * snapshot.MOST_BYTES)
    message = user.refused("run", user.write("train.py", ""))
    assert "over the limit of 1 GiB" in message
    assert "runs/old/model.bin (2 GiB)" in message
    assert ".phalanxignore" in message


def test_resume_keeps_the_code_and_outputs_unless_told_to_update(user):
    user.write("t.py", "import os; open('trail', 'a').write('old' + os.environ['WORLD_SIZE'] + ' '); exit(3)")
    job = user.run("t.py", code=3)
    user.write("t.py", "import os; open('trail', 'a').write('new' + os.environ['WORLD_SIZE'] + ' ')")
    user.phalanx("resume", job.id, "--nodes", 2, code=3)
    user.phalanx("resume", job.id, "--update-code", "--nodes", 1)
    trail = (job.work_dir / "trail").read_text().split()
    assert (trail[0], set(trail[1:-1]), trail[-1]) == ("old1", {"old2"}, "new1")
    status = job.status()
    assert (status["state"], status["attempts"]) == ("succeeded", 3)
    assert "nothing to resume" in user.refused("resume", job.id)


def test_new_code_may_turn_a_folder_into_a_link(user):
    user.write("conf/a", "old")
    job = user.run(user.write("t.py", "assert open('conf/a').read() == 'new'"), code=1)
    (user.project / "conf").rename(user.project / "conf2")
    (user.project / "conf").symlink_to("conf2")
    user.write("conf2/a", "new")
    user.phalanx("resume", job.id, "--update-code")


def test_unchanged_code_shares_the_last_archive_and_an_edit_that_keeps_size_and_time_does_not(user):
    for number in range(500):
        user.write(f"part/{number}.txt", "old")
    file = user.project / "part/7.txt"

    def archive():
        return user.run("--", "cat", "part/7.txt").folder.launch(1).code_archive

    assert (first := archive()).samefile(archive())
    before = file.stat()
    file.write_text("new")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "new" in user.run("--", "cat", "part/7.txt").stdout
    assert (first.stat().st_nlink, len(list(user.home.glob("frozen/*")))) == (2, 1)


def test_new_code_has_an_edit_that_keeps_size_and_time(user):
    job = user.run(user.write("t.py", "assert 0"), code=1)
    before = (user.project / "t.py").stat()
    os.utime(user.project / user.write("t.py", "assert 1"), ns=(before.st_atime_ns, before.st_mtime_ns))
    user.phalanx("resume", job.id, "--update-code")
