"""The baseline: a script that knows the final state, and writes each part of it once."""

import time
from collections.abc import Mapping, Sequence
from functools import partial

from e2e.bench.scale_fleet import Fleet
from e2e.bench.scale_stage import Api, for_each, open_stage
from enginefleet.api.schema import Json
from enginefleet.kube import kinds
from enginefleet.kube.kinds import GPU_NODE, INFERENCE_MODEL, NODE, Kind

_CHILDREN = (kinds.SERVICE, kinds.DEPLOYMENT, kinds.DISRUPTION_BUDGET, kinds.NETWORK_POLICY, kinds.VOLUME, kinds.CLAIM)

State = Mapping[Kind, Sequence[Json]]


def read_state(api: Api) -> State:
    state = {kind: api.get(kind)["items"] for kind in (INFERENCE_MODEL, GPU_NODE, NODE, *_CHILDREN)}
    state[kinds.SERVICE] = [service for service in state[kinds.SERVICE] if service["metadata"]["name"] != "kubernetes"]
    return state


def floor_seconds(state: State) -> float:
    """Times three writes a node, and two a model plus its objects, on a fresh API server with nobody watching."""
    with open_stage(controllers=()) as stage:
        api = stage.api
        Fleet(api, len(state[NODE]))

        def write_model(raw: Json) -> None:
            made = _create(api, INFERENCE_MODEL, raw)["metadata"]
            api.merge(INFERENCE_MODEL, made["namespace"], made["name"], {"status": raw["status"]}, "/status")

        def write_gpu_node(raw: Json) -> None:
            api.merge(GPU_NODE, "", raw["metadata"]["name"], {"spec": raw["spec"]})
            api.merge(GPU_NODE, "", raw["metadata"]["name"], {"status": raw["status"]}, "/status")

        def write_node(raw: Json) -> None:
            api.merge(NODE, "", raw["metadata"]["name"], {"metadata": {"labels": raw["metadata"]["labels"]}})

        started = time.monotonic()
        for_each(write_model, state[INFERENCE_MODEL])
        for kind in _CHILDREN:
            for_each(partial(_create, api, kind), state[kind])
        for_each(write_gpu_node, state[GPU_NODE])
        for_each(write_node, state[NODE])
        return time.monotonic() - started


def _create(api: Api, kind: Kind, raw: Json) -> Json:
    metadata = {key: value for key, value in raw["metadata"].items() if key in ("namespace", "name", "labels")}
    return api.create(kind, kind.manifest(metadata, spec=raw["spec"]))
