"""Decides the routes that a model's routers should have, and delivers them as an annotation of each router pod."""

from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta

from enginefleet.api.interface import Interface, Speed
from enginefleet.api.model_status import History, Release
from enginefleet.api.names import GPU_CLASS_LABEL, GROUP, MODEL_UID_LABEL, RELEASE_LABEL
from enginefleet.api.phases import Phase, phase_of
from enginefleet.api.protocols import TRITON, protocol_named
from enginefleet.api.revision import Revision
from enginefleet.api.spec.router import WORK_SECONDS
from enginefleet.api.tuning import TunedSetting
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.class_status import class_statuses
from enginefleet.controller.decide.placement.shared.room import LOAD_WINDOW
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.traffic.routers import Routers
from enginefleet.controller.decide.traffic.sequences import sequences_of
from enginefleet.controller.manifests.router import ROUTES_ANNOTATION
from enginefleet.controller.manifests.routing import SEQUENCE_POD, Endpoint, LoadWatch, Route, Routing
from enginefleet.controller.views import Pod
from enginefleet.controller.views.raw import parse_unix_time
from enginefleet.formats import FORMATS

_WRITTEN_ANNOTATION = f"{GROUP}/routes-written"
_DELIVERY_TIME = timedelta(seconds=3)
_MIN_REQUEST_LIMIT = 4
_RATE_ALONE = LoadWatch(int(LOAD_WINDOW.total_seconds()), 60, 3600, WORK_SECONDS, is_for_first_token=False)


def routing_of(
    history: History, placements: Mapping[str, Placement], classes: Mapping[str, str | None], workload: Workload
) -> Routing:
    """Builds the routing. `classes` gives, by name, the GPU class of each pod that still lacks that label."""
    model = workload.model
    endpoints = (
        Endpoint(
            pod.ip,
            labels.get(RELEASE_LABEL, ""),
            labels.get(GPU_CLASS_LABEL) or classes.get(pod.name) or "",
            SEQUENCE_POD.items() <= labels.items(),
            pod.name,
        )
        for pod, labels in ((pod, pod.metadata.labels) for pod in workload.available)
        if pod.ip and labels.get(MODEL_UID_LABEL, model.metadata.uid) == model.metadata.uid
    )
    # The status still knows the interface while no agent reports it.
    sequences = sequences_of([model.status.interface, *(found.interface for found in placements.values())])
    revisions = [release.revision for release in (history.deployed, _last_good_in_rollout(history)) if release]
    protocols = [protocol_named(revision.protocol) for revision in revisions]
    formats = [FORMATS[revision.format] for revision in revisions]
    load = _load_watch(workload, is_language_model=any(each.has_many_streams for each in formats))
    return Routing(
        routes=tuple(_routes(history, placements, model.status.interface, load.work_seconds if load else WORK_SECONDS)),
        load=load,
        endpoints=tuple(endpoints),
        may_sleep=bool(model.spec.sleep_after_seconds),
        sequences=sequences,
        protocol=next((protocol for protocol in protocols if protocol is not TRITON), TRITON),
        has_many_streams=any(each.has_many_streams for each in formats),
        has_several_models=any(each.has_several_models for each in formats),
    )


def _load_watch(workload: Workload, *, is_language_model: bool) -> LoadWatch | None:
    spec = workload.model.spec
    if not (options := spec.autoscaling):
        return _RATE_ALONE if spec.shares_gpus or workload.is_on_shared_gpus else None
    # What all routers have given a pod must take well under the target.
    work = round(min(options.target_seconds / 2 / spec.router_settings.replicas, WORK_SECONDS), 3)
    return LoadWatch(
        options.scale_down_after_seconds, options.span_seconds, options.target_seconds, work, is_language_model
    )


def _last_good_in_rollout(history: History) -> Release | None:
    return history.last_good_before if phase_of(history).is_rolling_out else None


def _routes(
    history: History, placements: Mapping[str, Placement], known: Interface | None, work_seconds: float
) -> Iterator[Route]:
    shares = [(_last_good_in_rollout(history), None), (history.deployed, history.canary_percent)]
    is_tuned = any(release and release.revision.tuned for release, _ in shares)
    for release, percent in shares:
        routes: dict[str, Route] = {}
        for part in placements[release.id].parts if release else ():
            timed = {entry.name: entry.speed for entry in class_statuses(part, ()) if entry.copies.available}
            speeds = {name: _weight(speed, is_tuned=is_tuned) if speed else None for name, speed in timed.items()}
            limits = {
                name: requests_at_once(
                    part.release.revision.for_class(name),
                    _with_own_batch(part.interface or known, part.release.revision.tuned.get(name)),
                    speed.requests_per_second * work_seconds / WORK_SECONDS if speed else None,
                )
                for name, speed in timed.items()
            }
            others = routes.get(label := part.release.name, Route(label, {}))  # each part has its own GPU classes
            routes[label] = Route(label, {**others.speeds, **speeds}, percent, {**others.limits, **limits})
        yield from routes.values()
    if phase_of(history) is not Phase.CANARY:  # beside a canary, only the releases that are named get requests
        yield from (Route(release, {}, 0, is_withdrawn=True) for release in history.withdrawn)


def _weight(speed: Speed, *, is_tuned: bool) -> float:
    """Tuned classes differ in their largest batch, which shows in a pod's curve and not in the time of one request."""
    rates = [point.requests_per_second for point in speed.curve or []] if is_tuned else []
    return max(rates, default=speed.requests_per_second)


def _with_own_batch(interface: Interface | None, setting: TunedSetting | None) -> Interface | None:
    return interface.replace(max_batch_size=setting.max_batch_size) if interface and setting else interface


def requests_at_once(revision: Revision, interface: Interface | None, speed: float | None) -> int:
    """Returns how many requests a router sends one pod at once."""
    return max(FORMATS[revision.format].request_limit(revision, interface, speed), _MIN_REQUEST_LIMIT)


def route_annotations(routing: Routing, routers: Routers) -> Iterator[tuple[Pod, Mapping[str, str | None]]]:
    """Yields the annotations to set on each router pod.

    The kubelet can miss a change that comes while it writes the file, so a second change soon follows each.
    """
    context = routers.context
    for pod in (pod for pod in routers.pods if pod.is_live):
        if pod.metadata.annotations.get(ROUTES_ANNOTATION) != routing.text:
            # A pod that has not started needs no reminder, and the kubelet looks again when it does.
            written = str(int(context.now.timestamp())) if pod.ip else None
            yield pod, {ROUTES_ANNOTATION: routing.text, _WRITTEN_ANNOTATION: written}
        elif (written_at := _written_at(pod)) and context.has_passed(_DELIVERY_TIME, written_at):
            yield pod, {_WRITTEN_ANNOTATION: None}


def are_in_force(routing: Routing, routers: Routers) -> bool:
    """Whether each ready router reports these routes, or has had the time to get them."""
    if any(pod.metadata.annotations.get(ROUTES_ANNOTATION) != routing.text for pod in routers.ready):
        return False
    return not any(map(_written_at, routers.ready)) or (
        routers.counters_of_ready.routing == routing.id and not routers.silent
    )


def _written_at(pod: Pod) -> datetime | None:
    return parse_unix_time(pod.metadata.annotations.get(_WRITTEN_ANNOTATION, ""))
