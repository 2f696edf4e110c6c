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
SANDBOX = "/v1/sandboxes/{name}"
HEADERS = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    home = tmp_path_factory.mktemp("openapi")
    policies = ["--policy", "sandboxes=3", "--policy", "network=none", "--policy", "timeout=2s"]
    with serving("--port", 0, *policies, NAPBOX_HOME=str(home)) as url, Napbox(url, key=KEY) as client:
        # Half of the requests name this one, to get past "not found".
        client.create("job", runtime="bash")
        yield url
        for checkpoint in client.checkpoints.list():
            client.checkpoints.remove(checkpoint.tag)
    remove_sandboxes(home)


@pytest.fixture(scope="module")
def document(url):
    return schemathesis.openapi.from_url(f"{url}/openapi.json", headers=HEADERS)


def pin_to_bash(options):
    """No generated request may install a package or pull an image."""
    if isinstance(options, dict):
        for name in ("install", "image", "isolation"):
            options.pop(name, None)
        options["runtime"] = "bash"


def confine(case):
    if isinstance(case.body, dict) and case.path.startswith("/v1/run"):
        pin_to_bash(case.body.setdefault("options", {}))
        case.body["language"] = "bash"
    elif case.path == SANDBOX and case.method in ("PUT", "PATCH"):
        # An empty body means the default runtime.
        case.body = case.body if isinstance(case.body, dict) else {}
        pin_to_bash(case.body)


def check(operation):
    @hypothesis.seed(1)
    @hypothesis.settings(
        max_examples=10,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(case=operation.as_strategy(), exists=hypothesis.strategies.booleans())
    def conforms(case, exists):
        confine(case)
        if exists and "{name}" in case.path:
            case.path_parameters["name"] = "job"
        case.call_and_validate(headers=HEADERS, checks=CHECKS)

    conforms()


def test_responses_conform(document, subtests):
    operations = [result.ok() for result in document.get_all_operations()]
    assert operations
    # What changes or removes the sandbox comes last, so that the rest find it working.
    for operation in sorted(operations, key=lambda it: (it.path == SANDBOX, it.method == "delete")):
        with subtests.test(operation.label):
            check(operation)


def test_every_error_code_has_a_class(document):
    codes = document.raw_schema["components"]["schemas"]["ErrorKind"]["enum"]
    assert {kind.code for kind in NapboxError.__subclasses__()} == {*codes, "connection_failed"}
