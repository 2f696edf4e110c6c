"""Prints the settings that `pip install` would use, from all of its files and variables."""

import importlib.util
import json
import sys

NO_PIP = 3

if importlib.util.find_spec("pip") is None:
    sys.exit(NO_PIP)

from pip._internal.commands import create_command  # noqa: E402
from pip._internal.models.index import PyPI  # noqa: E402

options, _ = create_command("install").parse_args([])
settings = {
    "default": PyPI.simple_url,
    "index": options.index_url,
    "extra": options.extra_index_urls,
    "links": options.find_links,
    "trusted": options.trusted_hosts,
    "no_index": bool(options.no_index),
    "cert": options.cert,
}
print(json.dumps(settings))
