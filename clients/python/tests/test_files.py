import filecmp
import os
import subprocess

import pytest
from support import python

from napbox import IsAFolder, NapboxWarning, NotFound, PermissionDenied


def test_files_round_trip(box):
    name = "odd & ü+%?#.bin"
    box.files.mkdir("tree/empty")
    box.files.write(f"tree/{name}", b"\x00\xff", mode=0o750)
    box.files.symlink(name, "tree/link")
    assert b"".join(box.files.read_chunks("tree/link")) == b"\x00\xff"
    assert {it.name: it.kind for it in box.files.list("tree")} == {
        "empty": "folder",
        "link": "symlink",
        name: "file",
    }
    assert (box.files.stat("tree/link").size, box.files.stat("tree/link").mode) == (2, 0o750)
    box.files.remove("tree")
    assert "tree" not in [it.name for it in box.files.list()]


def test_any_path_is_reached_with_the_users_permissions(box):
    box.files.write("/tmp/a/b.txt", "temporary")
    box.files.rename("/tmp/a/b.txt", "~/kept.txt")
    assert box.exec("cat ~/kept.txt").stdout == "temporary"
    assert not box.files.exists("/tmp/a/b.txt")
    assert box.files.exists("/tmp/a/../a")
    assert "Debian" in box.files.read_text("/etc/os-release")
    with pytest.raises(PermissionDenied):
        box.files.read("/etc/shadow")
    with pytest.raises(IsAFolder):
        box.files.read("/etc")


def test_a_folder_goes_in_and_comes_out_whole(box, tmp_path):
    source = tmp_path / "-odd: name"
    (source / "src/deep").mkdir(parents=True)
    (source / "src/deep/a.py").write_text("a")
    (source / "run").write_text("#!/bin/sh")
    (source / "run").chmod(0o750)
    os.utime(source / "run", (1e9, 1e9))
    (source / "link").symlink_to("run")
    box.files.upload(source, "/tmp/project")
    assert [it.path for it in box.files.list("/tmp/project", glob="**/*.py")] == ["src/deep/a.py"]
    assert len(box.files.list("/tmp/project", recursive=True)) == 5
    for _ in range(2):
        box.files.download("/tmp/project", tmp_path / "copy")
    assert sorted(path.name for path in (tmp_path / "copy").iterdir()) == ["link", "run", "src"]
    copied = (tmp_path / "copy/run").stat()
    assert (copied.st_mode & 0o777, copied.st_mtime) == (0o750, 1e9)
    assert os.readlink(tmp_path / "copy/link") == "run"
    with pytest.raises(PermissionDenied):
        box.files.upload(source, "/etc/project")


def test_one_file_keeps_its_mode_and_a_private_one_stays_private(box, tmp_path):
    (tmp_path / "tool").touch(0o700)
    box.files.upload(tmp_path / "tool", "/tmp/tool")
    box.files.download("/tmp/tool", tmp_path / "new/folder/tool")
    (tmp_path / "private").touch(0o600)
    box.files.download("/etc/passwd", tmp_path / "private")
    modes = [(tmp_path / name).stat().st_mode & 0o777 for name in ("new/folder/tool", "private")]
    assert modes == [0o700, 0o600]
    assert not box.files.exists("/tmp/tool/below")


def test_a_file_call_that_rebuilds_warns(client):
    with client.create(runtime="bash") as box:
        subprocess.run(["docker", "rm", "--force", box.inspect().container_id], check=True)
        with pytest.warns(NapboxWarning, match="new container"):
            assert box.files.exists("/etc")
    with pytest.raises(NotFound):
        box.files.exists("/etc")


def test_a_refused_upload_gives_the_reason(box):
    with pytest.raises(PermissionDenied):
        box.files.write("../outside", bytes(16 << 20))


def test_a_failed_download_leaves_the_old_file(box, tmp_path):
    (tmp_path / "old").write_text("old")
    with pytest.raises(NotFound):
        box.files.download("absent", tmp_path / "old")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(("kind", "finish"), [("Napbox", ""), ("AsyncNapbox", "asyncio.run")])
def test_large_files_stream_in_flat_memory(shared, tmp_path, kind, finish):
    source, copy = tmp_path / "source", tmp_path / "copy"
    with source.open("wb") as file:
        file.write(os.urandom(1 << 20))
        file.truncate(200 << 20)
    script = f"""
import asyncio, napbox, sys
files = napbox.{kind}().sandbox("shared").files
{finish}(files.upload(sys.argv[1], "large"))
{finish}(files.download("large", sys.argv[2]))
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    assert int(python(script, source, copy)) < 100 << 10
    assert filecmp.cmp(source, copy, shallow=False)
    shared.files.remove("large")
    copy.unlink()
