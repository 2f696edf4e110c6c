import asyncio
import os

import pytest
from support import Blocking, remove_sandboxes

from napbox import AsyncNapbox, Napbox


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    for name in ("NAPBOX_HOST", "NAPBOX_KEY", "NAPBOX_KEY_FILE", "NAPBOX_BINARY"):
        os.environ.pop(name, None)
    os.environ["NAPBOX_HOME"] = str(home)
    yield home
    remove_sandboxes(home)


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request):
    if request.param == "blocking":
        yield Napbox
    else:
        with asyncio.Runner() as runner:
            yield lambda *args, **kwargs: Blocking(AsyncNapbox(*args, **kwargs), runner.get_loop())


@pytest.fixture
def client(connect):
    with connect() as client:
        yield client


@pytest.fixture(scope="session")
def shared(home):
    with Napbox() as client:
        yield client.create("shared", runtime="bash")


@pytest.fixture
def box(client, shared):
    return client.sandbox(shared.name)
