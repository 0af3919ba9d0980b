"""Builds the probes of a Triton pod."""

from enginefleet.api.protocols import HTTP_PORT, ServingProtocol
from enginefleet.api.schema import Json

_MAX_LOAD_SECONDS, _WAIT_SECONDS, _TIMEOUT_SECONDS = 1800, 10, 5
# It runs beside a server that is loading, so it imports little.
_AWAIT_SERVER = """\
import os, socket, sys, time
port, path, seconds = sys.argv[1:]
host, end = "::1" if ":" in os.getenv("POD_IP", "") else "127.0.0.1", time.monotonic() + float(seconds)
while (left := end - time.monotonic()) > 0:
    try:
        with socket.create_connection((host, port), left) as server:
            server.sendall(f"GET {path} HTTP/1.0\\r\\n\\r\\n".encode())
            if server.makefile("rb").readline().split()[1:2] == [b"200"]:
                sys.exit()
        time.sleep(0.5)
    except OSError:
        time.sleep(0.02)
sys.exit(f"the server is not ready at {path} yet")
"""


def server_probes(protocol: ServingProtocol, ready_path: str) -> Json:
    """Builds the three probes.

    The kubelet probes once a second at most, so the startup probe waits for the server. An HTTP probe that came a
    moment too early would cost the pod a whole second.
    """
    return {
        "startupProbe": {
            "exec": {"command": await_server(HTTP_PORT, protocol.ready_path, _WAIT_SECONDS)},
            "periodSeconds": 1,
            "timeoutSeconds": _WAIT_SECONDS + _TIMEOUT_SECONDS,
            "failureThreshold": _MAX_LOAD_SECONDS // _WAIT_SECONDS,
        },
        "readinessProbe": _get(ready_path, period=2, failures=3),
        "livenessProbe": _get(protocol.live_path, period=10, failures=6),
    }


def await_server(port: int, path: str, seconds: float) -> list[str]:
    """Returns a command that succeeds as soon as the pod's server answers 200, and fails only after `seconds`."""
    return ["python3", "-I", "-S", "-c", _AWAIT_SERVER, str(port), path, str(seconds)]


def _get(path: str, period: int, failures: int) -> Json:
    target = {"path": path, "port": "http"}
    return {
        "httpGet": target,
        "periodSeconds": period,
        "timeoutSeconds": _TIMEOUT_SECONDS,
        "failureThreshold": failures,
    }
