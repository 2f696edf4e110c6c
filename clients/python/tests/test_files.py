import filecmp
import os

import pytest
from support import python

from napbox import NotFound, OutsideWorkspace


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


def test_a_refused_upload_gives_the_reason(box):
    with pytest.raises(OutsideWorkspace):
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
