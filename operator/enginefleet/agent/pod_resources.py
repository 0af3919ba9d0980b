"""Ask the kubelet which pod has which GPU."""

import logging
from functools import cache
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, message_factory

from enginefleet.agent.gpu_choice import Allocations
from enginefleet.api.names import HOLDER_CONTAINER, PLACEHOLDER_CONTAINER

logger = logging.getLogger(__name__)


def read_allocations(socket: Path, holder_prefix: str) -> Allocations | None:
    try:
        with grpc.insecure_channel(f"unix://{socket}") as channel:
            list_pods: Any = channel.unary_unary("/v1.PodResourcesLister/List")
            raw = list_pods(b"", timeout=5)
    except grpc.RpcError as error:
        logger.warning("cannot ask the kubelet about GPUs, so none is reserved: %s", error.details())
        return None
    serving: set[str] = set()
    held: set[str] = set()
    holders = 0
    for pod in _response_type().FromString(raw).pods:
        for container in pod.containers:
            # A time-sliced replica is its GPU's UUID with "::<number>" added.
            uuids = {device.partition("::")[0] for group in container.devices for device in group.ids}
            ours = container.name == HOLDER_CONTAINER and pod.name.startswith(holder_prefix)
            holders += bool(ours and uuids)
            (held if container.name in (HOLDER_CONTAINER, PLACEHOLDER_CONTAINER) else serving).update(uuids)
    return Allocations(serving, held, holders)


@cache
def _response_type() -> Any:
    """The five fields that we read of k8s.io/kubelet's podresources/v1, by their numbers there."""
    field = descriptor_pb2.FieldDescriptorProto

    def text(name: str, number: int, label: Any = field.LABEL_OPTIONAL) -> Any:
        return field(name=name, number=number, label=label, type=field.TYPE_STRING)

    def many(name: str, number: int, kind: str) -> Any:
        return field(name=name, number=number, label=field.LABEL_REPEATED, type_name=f".podresources.{kind}")

    messages = {
        "Devices": [text("ids", 2, field.LABEL_REPEATED)],
        "Container": [text("name", 1), many("devices", 2, "Devices")],
        "Pod": [text("name", 1), many("containers", 3, "Container")],
        "Response": [many("pods", 1, "Pod")],
    }
    file = descriptor_pb2.FileDescriptorProto(name="podresources.proto", package="podresources")
    for name, fields in messages.items():
        file.message_type.add(name=name, field=fields)
    return message_factory.GetMessages([file])["podresources.Response"]
