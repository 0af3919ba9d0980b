"""Stands in for NVIDIA's device plugin. As with that one, a pod cannot choose which GPU it gets."""

import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import deviceplugin_pb2 as messages
import deviceplugin_pb2_grpc as services
import grpc

from ..gpus import MPS_ROOT, Fixture

_SOCKETS = Path("/var/lib/kubelet/device-plugins")
_POLL_SECONDS = 0.5


class Plugin(services.DevicePluginServicer):
    def __init__(self, fixture: Path, mounts: dict[str, str]) -> None:
        self.fixture = fixture
        self.mounts = [
            messages.Mount(container_path=target, host_path=source, read_only=True) for target, source in mounts.items()
        ]

    def GetDevicePluginOptions(self, request: messages.Empty, context: grpc.ServicerContext) -> messages.Empty:
        return messages.Empty()

    def ListAndWatch(self, request: messages.Empty, context: grpc.ServicerContext) -> Iterator[messages.Devices]:
        sent = None
        while context.is_active():
            devices = [
                messages.Device(id=identity, health="Unhealthy" if device.lost else "Healthy")
                for identity, device in Fixture.read(self.fixture).offered().items()
            ]
            if devices != sent:
                yield messages.Devices(devices=devices)
                sent = devices
            time.sleep(_POLL_SECONDS)

    def Allocate(self, request: messages.Requests, context: grpc.ServicerContext) -> messages.Grants:
        visible = [",".join(identity.partition("::")[0] for identity in c.ids) for c in request.containers]
        fixture, variables, mounts = Fixture.read(self.fixture), {}, list(self.mounts)
        if any(gpu.compute_mode == "mps" for gpu in fixture.gpus):
            pipes = variables["CUDA_MPS_PIPE_DIRECTORY"] = f"/mps/{fixture.resource}/pipe"
            mounts.append(messages.Mount(container_path=pipes, host_path=f"{MPS_ROOT}/{fixture.resource}/pipe"))
            mounts.append(messages.Mount(container_path="/dev/shm", host_path=f"{MPS_ROOT}/shm"))
        grants = [messages.Grant(envs=variables | {"NVIDIA_VISIBLE_DEVICES": ids}, mounts=mounts) for ids in visible]
        return messages.Grants(containers=grants)


def serve(plugin: Plugin) -> None:
    """Serve until the resource is renamed, or until the kubelet restarts, which deletes the socket."""
    resource = Fixture.read(plugin.fixture).resource
    socket = _SOCKETS / f"{resource.replace('/', '-')}.sock"
    socket.unlink(missing_ok=True)
    server = grpc.server(ThreadPoolExecutor(4))
    services.add_DevicePluginServicer_to_server(plugin, server)
    server.add_insecure_port(f"unix://{socket}")
    server.start()
    with grpc.insecure_channel(f"unix://{_SOCKETS}/kubelet.sock") as channel:
        request = messages.RegisterRequest(version="v1beta1", endpoint=socket.name, resource_name=resource)
        services.RegistrationStub(channel).Register(request, wait_for_ready=True)
    while socket.exists() and Fixture.read(plugin.fixture).resource == resource:
        time.sleep(_POLL_SECONDS)
    server.stop(0).wait()


if __name__ == "__main__":
    fixture, mounts = map(Path, sys.argv[1:])
    while True:
        serve(Plugin(fixture, json.loads(mounts.read_text())))
