"""Runs the manual's Python examples. A comment after `print` is what it must print."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import python

EXAMPLES = re.findall(r"```python\n(.*?)```", Path(os.environ["CLIENTS_MANUAL"]).read_text(), re.S)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_example(example):
    assert [line for line in python(example).splitlines() if line] == re.findall(r"print.*  # (.*)", example)


def test_the_installed_types_accept_the_examples_and_refuse_bare_numbers(tmp_path):
    assert EXAMPLES
    for number, example in enumerate(EXAMPLES):
        (tmp_path / f"example_{number}.py").write_text(example)
    (tmp_path / "bare.py").write_text("import napbox\nnapbox.Napbox().create(memory=512, idle=30)\n")
    check = subprocess.run([sys.executable, "-m", "mypy", "--strict", "."], cwd=tmp_path, capture_output=True)
    errors = re.findall(r'(\w+)\.py:\d+: error: (?:Argument "(\w+)")?', check.stdout.decode())
    assert errors == [("bare", "memory"), ("bare", "idle")], check.stdout
