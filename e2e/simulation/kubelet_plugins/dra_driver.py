"""Stands in for the kubelet plugin of NVIDIA's DRA driver. As with that one, nothing holds a pod to its share."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dra_pb2 as messages
import dra_pb2_grpc as services
import grpc
import registration_pb2 as registration
import registration_pb2_grpc as registration_services

from ..dra_devices import DRIVER, by_device_name
from ..gpus import Fixture
from . import cdi
from .resource_api import call

_ENDPOINT = Path(f"/var/lib/kubelet/plugins/{DRIVER}/dra.sock")
_REGISTRY = Path(f"/var/lib/kubelet/plugins_registry/{DRIVER}-reg.sock")


class RefusalError(Exception):
    pass


class Driver(services.DRAPluginServicer):
    def __init__(self, fixture: Path, mounts: dict[str, str]) -> None:
        self.fixture, self.mounts = fixture, mounts

    def NodePrepareResources(self, request: messages.Claims, context: grpc.ServicerContext) -> messages.Preparations:
        outcomes = {}
        for claim in request.claims:
            try:
                outcomes[claim.uid] = messages.Preparation(devices=self._prepare(claim))
            except (RefusalError, OSError) as error:
                outcomes[claim.uid] = messages.Preparation(error=str(error))
        return messages.Preparations(by_uid=outcomes)

    def NodeUnprepareResources(self, request: messages.Claims, context: grpc.ServicerContext) -> messages.Releases:
        for claim in request.claims:
            cdi.remove(claim.uid)
        return messages.Releases(by_uid={claim.uid: messages.Release() for claim in request.claims})

    def _prepare(self, claim: messages.Claim) -> list[messages.Device]:
        live = call("GET", f"namespaces/{claim.namespace}/resourceclaims/{claim.name}")
        if not live or live["metadata"]["uid"] != claim.uid or "allocation" not in live["status"]:
            raise RefusalError(f"claim {claim.namespace}/{claim.name} is gone or has no allocation")
        results = [one for one in live["status"]["allocation"]["devices"]["results"] if one["driver"] == DRIVER]
        fixture = Fixture.read(self.fixture)
        cards, names = by_device_name(fixture), [result["device"] for result in results]
        for name in names:
            if name not in cards:
                raise RefusalError(f"this node has no device {name}")
            # The scheduler frees the GPU of a pod that is deleted by force before the kubelet does.
            if fixture.dra == "exclusive" and cdi.is_held_by_another(claim.uid, cards[name]):
                raise RefusalError(f"device {name} is still prepared for another claim")
        cdi.write(claim.uid, {name: cards[name] for name in names}, self.mounts, fixture.driver_version)
        return [
            messages.Device(
                requests=[result["request"].partition("/")[0]],  # a container names a request, not its subrequest
                pool=result["pool"],
                name=result["device"],
                cdi_ids=[cdi.device_id(claim.uid, result["device"])],
            )
            for result in results
        ]


class Registrar(registration_services.RegistrationServicer):
    def GetInfo(self, request: registration.Empty, context: grpc.ServicerContext) -> registration.Info:
        return registration.Info(type="DRAPlugin", name=DRIVER, endpoint=str(_ENDPOINT), versions=["v1.DRAPlugin"])

    def NotifyRegistrationStatus(
        self, request: registration.Verdict, context: grpc.ServicerContext
    ) -> registration.Empty:
        if not request.is_registered:
            print(f"the kubelet refused the DRA driver: {request.error}", flush=True)
        return registration.Empty()


def start(driver: Driver) -> grpc.Server:
    """The kubelet finds the socket in its registry, now and whenever it restarts."""
    server = grpc.server(ThreadPoolExecutor(1))  # one claim at a time, so that two cannot take one GPU
    services.add_DRAPluginServicer_to_server(driver, server)
    registration_services.add_RegistrationServicer_to_server(Registrar(), server)
    for socket in (_ENDPOINT, _REGISTRY):
        socket.parent.mkdir(exist_ok=True)
        socket.unlink(missing_ok=True)
        server.add_insecure_port(f"unix://{socket}")
    server.start()
    return server
