"""Holds a real server to its own OpenAPI document, with generated requests."""

import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)
from support import KEY, remove_sandboxes, serving

from napbox import Napbox, NapboxError

CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
HEADERS = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    home = tmp_path_factory.mktemp("openapi")
    policies = ["--policy", "sandboxes=3", "--policy", "network=none", "--policy", "timeout=2s"]
    with serving("--port", 0, *policies, NAPBOX_HOME=str(home)) as url, Napbox(url, key=KEY) as client:
        # The document's examples name this one, so some requests get past "not found".
        client.create("job", runtime="bash")
        yield url
    remove_sandboxes(home)


@pytest.fixture(scope="module")
def document(url):
    config = schemathesis.Config.from_dict({"seed": 1, "phases": {"coverage": {"enabled": False}}})
    return schemathesis.openapi.from_url(f"{url}/openapi.json", headers=HEADERS, config=config)


schema = schemathesis.pytest.from_fixture("document")


def pin_to_bash(options):
    """No generated request may install a package or pull an image."""
    if isinstance(options, dict):
        options.pop("install", None)
        options.pop("image", None)
        options["runtime"] = "bash"


@schema.parametrize()
@hypothesis.seed(1)
@hypothesis.settings(
    max_examples=10, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
def test_responses_conform(case):
    if isinstance(case.body, dict) and case.path.startswith("/v1/run"):
        pin_to_bash(case.body.setdefault("options", {}))
        case.body["language"] = "bash"
    elif case.path == "/v1/sandboxes/{name}" and case.method in ("PUT", "PATCH"):
        # An empty body means the default runtime.
        case.body = case.body if isinstance(case.body, dict) else {}
        pin_to_bash(case.body)
    case.call_and_validate(headers=HEADERS, checks=CHECKS)


def test_every_error_code_has_a_class(document):
    codes = document.raw_schema["components"]["schemas"]["ErrorKind"]["enum"]
    assert {kind.code for kind in NapboxError.__subclasses__()} == {*codes, "connection_failed"}
