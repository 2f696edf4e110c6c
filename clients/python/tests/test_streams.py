import asyncio
import signal
import subprocess
import sys

import pytest
from support import eventually, is_sleeping

from napbox import AsyncNapbox, Exit, InvalidInput, NotFound, Output, OutputFiles


def text(events):
    return "".join(event.text for event in events if isinstance(event, Output))


def test_a_run_streams_output_then_files_then_its_exit(client):
    *output, files, end = client.stream(
        r"printf '\xff' >&2; echo a > b; exit 2", language="bash", outputs=["b"]
    )
    assert [(event.stream, event.data) for event in output] == [("stderr", b"\xff")]
    assert files == OutputFiles({"b": b"a\n"}, {})
    assert isinstance(end, Exit)
    assert end.exit_code == 2


def test_input_is_echoed_in_whole_characters(box):
    with box.stream(["cat"], open_stdin=True) as stream:
        events = iter(stream)
        stream.write("€".encode()[:1])
        assert next(events).text == ""
        stream.write("€".encode()[1:])
        stream.close_stdin()
        assert text(events) == "€"


def test_a_terminal_is_resized(box):
    with box.stream("read line; stty size", terminal=(24, 80), open_stdin=True) as stream:
        stream.resize(30, 100)
        stream.write("\n")
        assert "30 100" in text(stream)


def test_long_output_arrives_whole(box):
    assert text(box.stream("seq 200000")).split() == [str(n) for n in range(1, 200001)]


def test_streams_raise_typed_errors(client, box):
    with pytest.raises(NotFound):
        list(client.sandbox("nowhere").stream("true"))
    with pytest.raises(InvalidInput), box.stream("true") as stream:
        stream.write("unwanted")


def test_leaving_a_stream_kills_the_command(box):
    with box.stream("sleep 600 & sleep 600"):
        eventually(lambda: is_sleeping(box))
    eventually(lambda: not is_sleeping(box))


def test_breaking_out_of_a_loop_kills_the_command_quietly(shared, caplog):
    def first(stream):
        for event in stream:
            return event.text
        return None

    async def first_async(stream):
        async for event in stream:
            return event.text
        return None

    async def leave():
        async with AsyncNapbox() as client:
            box = client.sandbox(shared.name)
            assert await first_async(box.stream(line)) == "ready\n"
            async with box.stream(line) as stream:
                assert await first_async(stream) == "ready\n"
            await asyncio.to_thread(eventually, lambda: not is_sleeping(shared))

    line = "sleep 600 & until grep -qx sleep /proc/$!/comm; do :; done; echo ready; wait"
    assert first(shared.stream(line)) == "ready\n"
    asyncio.run(leave())
    assert caplog.records == []


def test_cancelling_a_task_kills_the_command(shared):
    async def cancel():
        async with AsyncNapbox() as client:
            task = asyncio.create_task(client.sandbox(shared.name).exec("sleep 600"))
            await asyncio.to_thread(eventually, lambda: is_sleeping(shared))
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            await asyncio.to_thread(eventually, lambda: not is_sleeping(shared))

    asyncio.run(cancel())


def test_an_interrupt_kills_the_command_while_the_client_lives_on(shared):
    script = """
import napbox, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
box = napbox.Napbox().sandbox("shared")
try:
    box.exec("sleep 600")
except KeyboardInterrupt:
    sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as process:
        eventually(lambda: is_sleeping(shared))
        process.send_signal(signal.SIGINT)
        eventually(lambda: not is_sleeping(shared))
        assert process.poll() is None


def test_a_detached_command_is_listed_read_and_killed(box):
    command = box.detach("echo abcdef; exec sleep 600")
    with command.logs(follow=True) as logs:
        assert next(iter(logs)).offset == 7
    assert text(box.command(command.id).logs(offset=3)) == "def\n"
    assert {it.id: it.state for it in box.commands()}[command.id] == "running"
    command.kill(signal.SIGTERM)
    assert command.wait().exit_code == 143
    assert {it.id: it.exit for it in box.commands()}[command.id].exit_code == 143
