"""`napbox mcp`, through the official client."""

import os
from base64 import b64decode, b64encode
from functools import partial

import pytest
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from support import BINARY

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="


class Model:
    def __init__(self, portal, client):
        self.portal, self.client = portal, client

    def blocks(self, tool, fails=False, **arguments):
        result = self.portal.call(self.client.call_tool, tool, arguments)
        assert result.is_error == fails, result
        return result.content

    def text(self, tool, **arguments):
        return "\n".join(block.text for block in self.blocks(tool, **arguments))


@pytest.fixture(scope="module")
def model(home):
    server = StdioServerParameters(
        command=BINARY, args=["mcp", "--policy", "timeout=20s"], env=dict(os.environ)
    )
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(Client(server)) as client:
        yield Model(portal, client)


def test_the_tools_are_listed(model):
    tools = {tool.name: tool for tool in model.portal.call(model.client.list_tools).tools}
    assert tools.keys() == {"run_code", "run_command", "read_file", "write_file", "list_files"}
    assert tools["run_code"].input_schema["required"] == ["code"]


def test_code_runs(model):
    assert model.text("run_code", code="print(6 * 7); exit(3)") == "exit code 3\nstdout:\n42"


def test_a_named_sandbox_keeps_files(model, home):
    at = {"sandbox": "notes"}
    assert model.text("run_command", command="echo one > a", runtime="bash", **at) == "exit code 0"
    assert model.text("write_file", path="sub/b", content="two", **at) == "Wrote 3 bytes."
    assert model.text("run_command", command="cat a sub/b", **at).endswith("one\ntwo")
    assert model.text("read_file", path="a", **at) == "one\n"
    assert model.text("list_files", **at).splitlines() == ["a (4 bytes)", "sub/"]
    assert (home / "tenants/mcp/sandboxes/notes").is_dir()


def test_a_png_comes_back_as_an_image(model):
    code = f"echo {PNG} | base64 -d > dot.png"
    image = model.blocks("run_code", code=code, language="bash", outputs=["dot.png"])[-1]
    assert (image.type, image.mime_type, b64decode(image.data)) == ("image", "image/png", b64decode(PNG))


def test_long_output_keeps_its_start_and_end(model):
    text = model.text("run_code", code="seq 100000", language="bash")
    assert len(text) < 17_000
    assert text.startswith("exit code 0\nstdout:\n1\n2\n")
    assert "bytes left out" in text
    assert text.endswith("\n100000")


def test_the_policy_refuses_a_private_address(model):
    # The code makes no connection, whether or not it is let through.
    refusal = model.text("run_code", fails=True, code="true", language="bash", allow_hosts=["127.0.0.1"])
    assert "private address 127.0.0.1" in refusal


def test_the_policy_bounds_the_timeout(model):
    assert "a timeout over 20s" in model.text("run_code", fails=True, code="pass", timeout_seconds=21)
    assert "exit code 124" in model.text("run_code", code="sleep 600", language="bash", timeout_seconds=1)


def test_a_picture_that_models_refuse_is_described_instead(model):
    wide = bytearray(b64decode(PNG))
    wide[16:20] = (8001).to_bytes(4)
    code = f"echo {b64encode(wide).decode()} | base64 -d > wide.png"
    blocks = model.blocks("run_code", code=code, language="bash", outputs=["wide.png"])
    assert {block.type for block in blocks} == {"text"}
    assert "8000" in blocks[-1].text


def test_an_unknown_argument_is_refused(model):
    assert "memory" in model.text("run_code", fails=True, code="pass", memory="2g")


def test_a_long_call_reports_progress(model):
    seen = []

    async def note(progress, total, message):
        seen.append(progress)

    arguments = {"code": "sleep 5", "language": "bash"}
    model.portal.call(partial(model.client.call_tool, "run_code", arguments, progress_callback=note))
    assert seen
    assert seen == sorted(set(seen))
