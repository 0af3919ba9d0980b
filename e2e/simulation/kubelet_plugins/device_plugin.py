"""Stands in for NVIDIA's device plugin. As with that one, a pod cannot choose which GPU it gets."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import deviceplugin_pb2 as messages
import deviceplugin_pb2_grpc as services
import grpc

from ..gpus import MPS_ROOT, Fixture
from .time_slices import distribute, gpu_of

_SOCKETS = Path("/var/lib/kubelet/device-plugins")
_POLL_SECONDS = 0.5
_OPTIONS = messages.Options(get_preferred_allocation_available=True)


class Plugin(services.DevicePluginServicer):
    def __init__(self, fixture: Path, mounts: dict[str, str]) -> None:
        self.fixture = fixture
        self.mounts = [
            messages.Mount(container_path=target, host_path=source, read_only=True) for target, source in mounts.items()
        ]

    def GetDevicePluginOptions(self, request: messages.Empty, context: grpc.ServicerContext) -> messages.Options:
        return _OPTIONS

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

    def GetPreferredAllocation(self, request: messages.Choices, context: grpc.ServicerContext) -> messages.Preferences:
        offered = Fixture.read(self.fixture).offered()
        picks = [distribute(offered, c.available, c.required, c.size) for c in request.containers]
        return messages.Preferences(containers=[messages.Preference(ids=ids) for ids in picks])

    def Allocate(self, request: messages.Requests, context: grpc.ServicerContext) -> messages.Grants:
        visible = [",".join(map(gpu_of, c.ids)) for c in request.containers]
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
        request = messages.RegisterRequest(
            version="v1beta1", endpoint=socket.name, resource_name=resource, options=_OPTIONS
        )
        services.RegistrationStub(channel).Register(request, wait_for_ready=True)
    while socket.exists() and Fixture.read(plugin.fixture).resource == resource:
        time.sleep(_POLL_SECONDS)
    server.stop(0).wait()
