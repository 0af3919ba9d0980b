"""Builds the Service through which clients reach a model."""

from collections.abc import Mapping

from enginefleet.api.model import InferenceModel
from enginefleet.api.protocols import PORTS
from enginefleet.api.schema import Json
from enginefleet.controller.manifests.common import TLS_LABEL, Desired, owned_metadata, selector
from enginefleet.controller.views import Role
from enginefleet.kube.kinds import SERVICE


def service(
    model: InferenceModel, labels: Mapping[str, str], role: Role = Role.SERVER, narrowing: Mapping[str, str] = {}
) -> Desired:
    """Builds the Service for the pods of `role`, on the cluster's first IP family, since Triton listens on only one."""
    asked = model.spec.service
    metadata = owned_metadata(model, Role.SERVER, model.short_name, {**labels, **(asked.labels or {})})
    if asked.annotations:
        metadata["annotations"] = asked.annotations
    # A mesh or a gateway would take the protocol from a port's name, or else speak HTTP/1.1 to it.
    encrypted = {"appProtocol": "https"} if TLS_LABEL in narrowing else {}
    ports = [_port("http") | encrypted, _port("grpc") | (encrypted or {"appProtocol": "kubernetes.io/h2c"})]
    if asked.type == "ClusterIP" or not model.spec.access.is_guarded:  # the metrics need no token
        ports.append(_port("metrics"))
    spec = {"type": asked.type, "selector": selector(model, role) | dict(narrowing), "ports": ports}
    return Desired(SERVICE, SERVICE.manifest(metadata, spec=spec))


def _port(name: str) -> Json:
    return {"name": name, "port": PORTS[name], "targetPort": name}
