"""A mutant may lose a test's `url=`, and dial the real provider. This keeps its processes on the machine.

It is installed beside the mutant as `sitecustomize`, so that it holds in the processes that tests start as well.
"""

import os
import sys

_LOCAL = (None, "", "localhost", "127.0.0.1", "127.0.0.2", "::1")


def _refuse_other_hosts(event: str, arguments: tuple) -> None:
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if (host.decode() if isinstance(host, bytes) else host) not in _LOCAL:
        raise OSError(f"Mutants may reach only this machine, not {host}.")


for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
    del os.environ[name]
sys.addaudithook(_refuse_other_hosts)
