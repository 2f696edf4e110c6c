import asyncio
import ssl
import subprocess
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from urllib.parse import urlsplit

import pytest
from support import KEY, serving

from napbox import AsyncNapbox, ConnectionFailed, Forbidden, InvalidInput, Napbox, Unauthorized


@pytest.fixture(scope="module")
def url(home):
    with serving("--port", 0) as url:
        yield url


def test_http_needs_the_key_and_obeys_the_policy(connect, url):
    with connect(url, key=KEY) as client:
        assert client.execute("echo hi", language="bash").stdout == "hi\n"
        with pytest.raises(Forbidden):
            client.create(runtime="bash", memory="64GiB")
    with pytest.raises(Unauthorized), connect(url, key="wrong") as client:
        client.sandboxes()


def test_the_environment_names_a_unix_socket(connect, monkeypatch, tmp_path_factory):
    with serving("--socket", tmp_path_factory.mktemp("unix") / "socket") as address:
        monkeypatch.setenv("NAPBOX_HOST", address)
        monkeypatch.setenv("NAPBOX_KEY", KEY)
        client = connect()
        assert client.sandboxes() == []
    with pytest.raises(ConnectionFailed), client:
        client.sandboxes()


def test_a_url_needs_a_scheme(connect):
    with pytest.raises(InvalidInput):
        connect("localhost:3000")


def test_https_checks_the_certificate(url, monkeypatch, tmp_path):
    certificate, key = tmp_path / "certificate", tmp_path / "key"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    async def copy(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def forward(reader, writer):
        answers, server = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        await asyncio.gather(copy(reader, server), copy(answers, writer))

    async def check():
        async with await asyncio.start_server(forward, "127.0.0.1", 0, ssl=context) as proxy:
            secure = f"https://127.0.0.1:{proxy.sockets[0].getsockname()[1]}/"
            with pytest.raises(ConnectionFailed, match="CERTIFICATE"):
                await AsyncNapbox(secure, key=KEY).sandboxes()
            with pytest.raises(ConnectionFailed, match="CERTIFICATE"):
                await asyncio.to_thread(Napbox(secure, key=KEY).sandboxes)
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
            async with AsyncNapbox(secure, key=KEY) as client:
                assert await client.sandboxes() == []
            with Napbox(secure, key=KEY) as client:
                assert await asyncio.to_thread(client.sandboxes) == []

    asyncio.run(check())


class EndsEarly(BaseHTTPRequestHandler):
    """Answers as a gateway does whose upstream has gone: the stream is well formed, and has no exit."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'data: {"type": "start", "id": "1"}\n\n')


def test_a_stream_with_no_exit_is_no_success(connect):
    with HTTPServer(("127.0.0.1", 0), EndsEarly) as server:
        Thread(target=server.handle_request).start()
        url = f"http://127.0.0.1:{server.server_port}"
        with connect(url, key=KEY) as client, pytest.raises(ConnectionFailed, match="before the command did"):
            list(client.stream("true", language="bash"))
