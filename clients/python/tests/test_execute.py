import pickle
from datetime import timedelta

import pytest

from napbox import CommandNotFound, InvalidInput, NapboxError, NotFound, Size


def test_code_runs_with_its_arguments_input_and_files(client):
    code = "import os, sys; print(sys.argv[1], os.environ['A'], input()); os.rename('in', 'out'); sys.exit(3)"
    result = client.execute(
        code,
        language="python",
        args=["one"],
        env={"A": "two"},
        stdin="três\n",
        files={"in": b"\x00\xff"},
        outputs=["out", "absent"],
    )
    assert (result.exit_code, result.ok, result.stdout) == (3, False, "one two três\n")
    assert (result.files, list(result.missing)) == ({"out": b"\x00\xff"}, ["absent"])


def test_a_command_runs_with_its_secrets_masked(client):
    result = client.execute(command="echo $TOKEN >&2", runtime="bash", secrets={"TOKEN": "swordfish"})
    assert (result.ok, result.stderr) == (True, "***\n")


def test_limits_take_typed_units(box):
    assert box.exec(["sleep", "600"], timeout=timedelta(milliseconds=50)).timed_out
    result = box.exec("yes | head -c 5000", max_output=Size.kib(1), timeout="off")
    assert (len(result.stdout), result.truncated) == (1024, True)


@pytest.mark.parametrize("option", ["memory", "disk", "max_output", "timeout", "idle", "no_such_option"])
def test_bare_numbers_and_unknown_options_are_type_errors(client, option):
    with pytest.raises(TypeError, match=option):
        client.execute("true", **{option: 512})


def test_errors_have_a_class_a_code_and_a_fix(client, box):
    with pytest.raises(NotFound):
        client.sandbox("nowhere").exec("true")
    with pytest.raises(CommandNotFound):
        box.exec(["no-such-program"])
    with pytest.raises(InvalidInput) as caught:
        box.exec("true", max_output="1GiB")
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, NapboxError)
    assert error.code == "invalid_input"
    assert "stream" in error.fix
