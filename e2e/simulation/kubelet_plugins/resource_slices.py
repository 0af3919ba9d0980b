"""Keeps the node's ResourceSlices in step with its fixture."""

import time
from http.client import HTTPException
from pathlib import Path

from ..dra_devices import DRIVER, Json, dra_devices
from ..gpus import Fixture
from .resource_api import call

_POLL_SECONDS = 0.5
_RECHECK_SECONDS = 5  # a kubelet deletes its node's slices when it starts


def keep_published(fixture: Path, node: str) -> None:
    published, due = None, 0.0
    while True:
        slices = dra_devices(Fixture.read(fixture))
        if slices != published or (slices and time.monotonic() > due):
            try:
                _publish(node, slices)
                published, due = slices, time.monotonic() + _RECHECK_SECONDS
            except (OSError, HTTPException) as error:
                print(f"cannot publish the ResourceSlices: {error}", flush=True)
        time.sleep(_POLL_SECONDS)


def _publish(node: str, slices: list[list[Json]]) -> None:
    live = call("GET", f"resourceslices?fieldSelector=spec.nodeName={node},spec.driver={DRIVER}")["items"]
    if [old["spec"]["devices"] for old in live] == slices:
        return
    for old in live:
        call("DELETE", f"resourceslices/{old['metadata']['name']}")
    generation = 1 + max((old["spec"]["pool"]["generation"] for old in live), default=0)
    pool = {"name": node, "generation": generation, "resourceSliceCount": len(slices)}
    for index, devices in enumerate(slices):
        spec = {"driver": DRIVER, "nodeName": node, "pool": pool, "devices": devices}
        call("POST", "resourceslices", {"metadata": {"name": f"{node}-{DRIVER}-{index:02}"}, "spec": spec})
