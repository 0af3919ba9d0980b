"""The startup probe's command, run against a real socket."""

import os
import socket
import subprocess
import sys
import time

import pytest

from enginefleet.api.protocols import TRITON
from enginefleet.controller.manifests.probes import await_server, server_probes


def start_probe(server, seconds, **env):
    _, *arguments = await_server(server.getsockname()[1], "/ready", seconds)
    return subprocess.Popen([sys.executable, *arguments], env=os.environ | env, stderr=subprocess.PIPE, text=True)


def answer(server, reply):
    server.settimeout(10)
    with server.accept()[0] as connection:
        request = connection.recv(1000)
        connection.sendall(reply)
    return request


@pytest.mark.parametrize(
    ("family", "loopback", "pod_ip"), [(socket.AF_INET, "127.0.0.1", "10.0.0.1"), (socket.AF_INET6, "::1", "fd00::1")]
)
def test_one_probe_waits_for_a_server_that_starts_late(family, loopback, pod_ip):
    with socket.socket(family) as server:
        server.bind((loopback, 0))
        with start_probe(server, 10, POD_IP=pod_ip) as probe:
            time.sleep(0.1)
            server.listen()
            assert answer(server, b"HTTP/1.0 200 OK\r\n\r\n").startswith(b"GET /ready ")
            assert probe.wait() == 0


@pytest.mark.parametrize("reply", [b"HTTP/1.1 400 Bad Request\r\n\r\n200", None], ids=["not-ready", "hangs"])
def test_it_fails_only_when_its_time_is_up(reply):
    began = time.monotonic()
    with socket.create_server(("127.0.0.1", 0)) as server, start_probe(server, 0.2, POD_IP="") as probe:
        if reply:
            answer(server, reply)
        assert probe.communicate(timeout=10)[1] == "the server is not ready at /ready yet\n"
    assert probe.returncode == 1
    assert time.monotonic() - began >= 0.2


def test_a_server_has_half_an_hour_to_load():
    probe = server_probes(TRITON, "/")["startupProbe"]
    wait = float(probe["exec"]["command"][-1])
    assert wait * probe["failureThreshold"] == 1800
    assert wait < probe["timeoutSeconds"]
