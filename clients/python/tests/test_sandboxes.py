import subprocess

import pytest

from napbox import NotFound, Size


def test_a_named_sandbox_keeps_its_files_until_removed(client):
    with client.create("named", runtime="bash", memory=Size.mib(128), labels={"a": "b"}) as box:
        assert (box.created.outcome, box.created.spec["memory"]) == ("created", "128MiB")
        assert box.update(idle="3m").spec["idle"] == "3m"
        box.exec("echo kept > file")
    assert (box.inspect().state, box.files.read("file")) == ("stopped", b"kept\n")
    box.touch()
    assert {it.name: it.state for it in client.sandboxes()}["named"] == "running"
    box.remove()
    with pytest.raises(NotFound):
        box.inspect()


def test_checkpoints_travel_and_forks_are_independent(client, tmp_path):
    with client.create(runtime="bash") as box:
        box.files.write("state", "saved")
        assert box.checkpoint("first").sandbox == box.name
        with box.fork("copy") as copy:
            box.files.write("state", "changed")
            assert copy.files.read_text("state") == "saved"
            copy.remove()
    assert box.name not in [it.name for it in client.sandboxes()]
    client.checkpoints.export("first", tmp_path / "archive")
    client.checkpoints.remove("first")
    assert client.checkpoints.import_(tmp_path / "archive", tag="second").tag == "second"
    assert [it.tag for it in client.checkpoints.list()] == ["second"]
    with client.create(from_checkpoint="second") as restored:
        assert restored.exec("cat state").stdout == "saved"
    client.checkpoints.remove("second")


def test_capabilities_include_containers(client):
    assert {it.isolation: it.available for it in client.capabilities()}["container"]


def test_a_return_from_retirement_is_reported(client):
    def retire():
        subprocess.run(["docker", "rm", "-f", box.inspect().container_id], check=True, capture_output=True)

    with client.create(runtime="bash") as box:
        assert box.touch() == []
        retire()
        assert "new container" in box.touch()[0]
        retire()
        assert "new container" in box.detach("true").warnings[0]


def test_an_empty_list_clears(client, tmp_path):
    with client.create(runtime="bash", mounts=[f"{tmp_path}:/data"], env={"A": "1"}) as box:
        spec = box.update(mounts=[], clear=["env"]).spec
        assert (spec["mounts"], spec["env"]) == ([], {})
