"""Prints the settings that `pip install` would use, from all of its files and variables."""

import importlib.util
import json
import sys
from urllib.parse import quote

NO_PIP = 3

if importlib.util.find_spec("pip") is None:
    sys.exit(NO_PIP)

from pip._internal.commands import create_command  # noqa: E402
from pip._internal.models.index import PyPI  # noqa: E402
from pip._vendor.requests.utils import get_auth_from_url, get_netrc_auth  # noqa: E402


def with_login(url: str) -> str:
    """pip looks in netrc for a URL that holds no login."""
    login = None if any(get_auth_from_url(url)) else get_netrc_auth(url)
    if login is None:
        return url
    return url.replace("://", f"://{quote(login[0], safe='')}:{quote(login[1], safe='')}@", 1)


options, _ = create_command("install").parse_args([])
settings = {
    "default": PyPI.simple_url,
    "index": with_login(options.index_url),
    "extra": [with_login(url) for url in options.extra_index_urls],
    "links": [with_login(url) for url in options.find_links],
    "trusted": options.trusted_hosts,
    "no_index": bool(options.no_index),
    "cert": options.cert,
}
print(json.dumps(settings))
