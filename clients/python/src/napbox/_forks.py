"""Keeps a fork from holding its parent's connections open: the server cancels only once one has closed."""

import os
from contextlib import suppress
from weakref import WeakKeyDictionary

import httpcore

_sockets: WeakKeyDictionary[object, tuple[int, os.stat_result]] = WeakKeyDictionary()


def withhold_from_forks(response: httpcore.Response) -> None:
    stream = response.extensions["network_stream"]
    if stream not in _sockets:
        # The server may have closed it already.
        with suppress(OSError):
            descriptor = stream.get_extra_info("socket").fileno()
            _sockets[stream] = (descriptor, os.fstat(descriptor))


def _let_go() -> None:
    for descriptor, identity in list(_sockets.values()):
        with suppress(OSError), open(os.devnull, "rb") as null:
            # Replaced, not closed, as an object still owns the number and will close it.
            if os.path.samestat(os.fstat(descriptor), identity):
                os.dup2(null.fileno(), descriptor, inheritable=False)
    _sockets.clear()


os.register_at_fork(after_in_child=_let_go)
