"""Decides which release a rollback goes to, and the spec that leads there. The operator and the command share it."""

from collections.abc import Mapping, Sequence

from enginefleet.api.model import InferenceModel
from enginefleet.api.names import ROLLBACK_DIGEST_ANNOTATION
from enginefleet.api.releases import ReleaseRecord, ReleaseSpec
from enginefleet.api.schema import Json
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.releases.specs import SOURCE_FIELDS, release_fields, with_release_fields
from enginefleet.controller.decide.source.origins import rollback_digest_mark
from enginefleet.controller.decide.source.pins import recall_pins
from enginefleet.controller.snapshot import ModelSnapshot


def previous_release(
    model: InferenceModel, records: Sequence[ReleaseRecord], specs: Mapping[str, ReleaseSpec]
) -> ReleaseRecord | None:
    """Returns the last good release that the spec does not ask for.

    A restart or an upgrade makes a release of the same spec, and going back to that would change nothing.
    """
    good = (record for record in records if record.outcome.is_good)
    return next((record for record in good if not is_asked_for(model, record, specs.get(record.name))), None)


def is_asked_for(model: InferenceModel, record: ReleaseRecord, kept: ReleaseSpec | None) -> bool:
    """Whether the spec names this release's files, with its settings."""
    source = model.status.source
    if not (kept and source and (source.request, source.own_digest) == (model.source_request, record.digest)):
        return False
    return _settings(kept.spec) == _settings(release_fields(model))


def rolled_back(model: InferenceModel, record: ReleaseRecord, kept: ReleaseSpec) -> InferenceModel:
    """Returns the model as a rollback to this release leaves it."""
    spec = with_release_fields(model.spec, kept.spec)
    if not model.status.history.still_serves(record.name) and spec.canary_traffic_percent != 100:
        spec = spec.replace(canary_traffic_percent=None)  # or it would come back as a canary
    annotations = {key: text for key, text in model.metadata.annotations.items() if key != ROLLBACK_DIGEST_ANNOTATION}
    earlier = model.replace(spec=spec, metadata=model.metadata.replace(annotations=annotations))
    pins = recall_pins(earlier)
    if spec.digest or (pins.model and pins.model.own_digest == record.digest and not pins.missing(earlier)):
        return earlier
    # The URI alone would be read again, and may hold other files by now.
    earlier = earlier.replace(spec=spec.replace(digest=record.digest))
    marked = annotations | {ROLLBACK_DIGEST_ANNOTATION: rollback_digest_mark(earlier)}
    return earlier.replace(metadata=model.metadata.replace(annotations=marked))


def cached_sources(placements: Sequence[Placement], snapshot: ModelSnapshot) -> set[str]:
    """Returns the keys of the sources that the model's nodes could give to others."""
    nodes = set[str]().union(*snapshot.held.values(), *(placement.nodes for placement in placements))
    agents = (snapshot.fleet.agent(node, runtime) for node in nodes for runtime in snapshot.fleet.agents_up(node))
    return {key for agent in agents if agent for key in agent.sources}


def resumed(model: InferenceModel) -> InferenceModel:
    """Returns the model without `suspend`, under which no plan looks at the files that its spec names."""
    return model.replace(spec=model.spec.replace(suspend=False))


def _settings(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if name not in SOURCE_FIELDS}
