"""Shows the installed packages to the Python of another's image: after the user's own, and to no venv."""

import os
import site
import sys

_HERE = os.path.dirname(__file__)


def _is_the_images_own() -> bool:
    """An image may have a venv of its own on its PATH."""
    with open(os.path.join(_HERE, "image-path")) as path:
        return sys.prefix == sys.base_prefix or os.path.join(sys.prefix, "bin") in path.read().split(":")


sys.path[:] = [entry for entry in sys.path if entry != _HERE]
if _is_the_images_own():
    _system = set(site.getsitepackages())
    _first = next((index for index, entry in enumerate(sys.path) if entry in _system), len(sys.path))
    sys.path.insert(_first, "/.napbox/packages/python")

# This module hides any of the image's by the same name.
_ours = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as error:
    if error.name != __name__:
        raise
    sys.modules[__name__] = _ours
