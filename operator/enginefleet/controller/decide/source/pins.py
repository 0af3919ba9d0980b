"""Finds, among the pins that a model remembers, those that its spec asks for. Only the rest is fetched."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from enginefleet.api.model import InferenceModel
from enginefleet.api.revision import Revision
from enginefleet.api.source.fetch import FetchResult, PinnedSamples, PinnedSource, PinOrigin, SourcePart
from enginefleet.controller.decide.source.origins import (
    checksums_identify,
    checksums_match,
    model_origin,
    samples_origin,
)
from enginefleet.formats import FORMATS


@dataclass(frozen=True)
class Pins:
    """The pins of a model's files and of its samples, each None until it is made."""

    model: PinnedSource | None
    """The pin of the model's files, with its first `origin`, or none if it is new. Its `samples` are ignored."""
    samples: PinnedSamples | None

    def missing(self, model: InferenceModel) -> frozenset[SourcePart]:
        lacks = {
            SourcePart.MODEL: not self.model,
            SourcePart.SAMPLES: model.spec.validation.samples_uri and not self.samples,
        }
        return frozenset(part for part, is_lacking in lacks.items() if is_lacking)

    def completed_by(self, fetched: FetchResult, model: InferenceModel) -> "Pins":
        """Returns these pins with the missing ones filled from a fetch. An existing pin is never replaced."""
        source, samples, uri = self.model, self.samples, model.spec.validation.samples_uri
        # Files that were pinned together with their samples are fetched again without them.
        is_same_model = source and source.includes_samples and fetched.digest == source.own_digest
        if fetched.digest and (not source or is_same_model):
            found = fetched.model_dump(exclude={"certificate", "samples"})
            source = PinnedSource(request="", origin=source.origin if source else None, **found)
            samples = samples if samples and samples.digest else None
        if uri and fetched.samples and not samples:
            samples = PinnedSamples(origin=samples_origin(model, uri), **dict(fetched.samples))
        return Pins(source, samples)

    def for_status(self, model: InferenceModel) -> PinnedSource:
        """Returns both pins as `status.source`, marked as made for the current spec."""
        assert self.model
        source, origin, uri = self.model, model_origin(model), model.spec.validation.samples_uri
        if source.origin and source.origin.uri != origin.uri:
            source = source.replace(version=None)  # it means nothing at another URI
        # A format with late files uses `model_digest` for the digest without those.
        if not (FORMATS[source.format].late_files or source.includes_samples):
            source = source.replace(model_digest=source.digest if self.samples else None)
        samples = self.samples.replace(origin=samples_origin(model, uri)) if self.samples and uri else None
        return source.replace(request=model.source_request, origin=origin, samples=samples)


def recall_pins(model: InferenceModel) -> Pins:
    """Returns the remembered pins that fit the spec."""
    history, origin = model.status.history, model_origin(model)
    current = with_origin(model.status.source, model) if model.status.source else None
    earlier = {name: with_origin(pin, model) for name, pin in history.earlier_sources.items()}
    revisions = [release.revision for release in history.releases]
    in_use = [*filter(None, [current]), *(earlier[r.name] for r in revisions if r.name in earlier)]
    known = [*in_use, *earlier.values(), *(_pin_of(revision, model) for revision in revisions)]

    chosen = next(_candidates(model, origin, in_use, known), None)
    if not (uri := model.spec.validation.samples_uri):
        return Pins(chosen, None)
    wanted = samples_origin(model, uri)
    named = [pin for pin in earlier.values() if checksums_identify(model.spec, pin)]
    usable = [
        (pin, pin.samples)
        for pin in filter(None, [chosen, *in_use, *named])
        if pin.samples and pin.samples.origin.uri == wanted.uri
        if pin.samples.digest or (chosen and chosen.digest == pin.digest)
    ]
    # An edit that names a model by its checksum goes back to that release, with the samples that it passed.
    goes_back = chosen and (chosen is not current or not chosen.origin or chosen.origin.checksums != origin.checksums)
    fitting = (s for pin, s in usable if (goes_back and pin is chosen) or s.origin.holds_for(wanted))
    return Pins(chosen, next(fitting, None))


def _candidates(
    model: InferenceModel, origin: PinOrigin, in_use: Sequence[PinnedSource], known: Sequence[PinnedSource]
) -> Iterator[PinnedSource]:
    """Yields the pins that fit, best first. A URI that no release uses may have changed, so it is fetched again."""
    # Either the spec is as it was, or an edit has been reverted.
    yield from (pin for pin in in_use if pin.origin == origin)
    yield from (pin for pin in known if checksums_identify(model.spec, pin))
    yield from (
        pin for pin in in_use if pin.origin and pin.origin.holds_for(origin) and checksums_match(model.spec, pin)
    )


def earlier_pins(model: InferenceModel, pinned: PinnedSource | None) -> dict[str, PinnedSource]:
    """Returns the pins to remember once the status shows `pinned`, by revision: those of the listed releases."""
    history, replaced = model.status.history, model.status.source and with_origin(model.status.source, model)
    revisions = [release.revision for release in history.releases]
    kept = {history.previous_revision, *(revision.name for revision in revisions)}
    kept.update(name for spec in history.release_specs.values() for name in spec.revisions)
    pins = {name: pin for name, pin in history.earlier_sources.items() if name in kept}
    if replaced and replaced != pinned:
        files = (replaced.digest, replaced.samples_digest)
        pins |= {r.name: replaced for r in revisions if (r.source_digest, r.samples_digest) == files}
    return pins


def with_origin(pin: PinnedSource, model: InferenceModel) -> PinnedSource:
    """Returns the pin with its `origin`.

    A pin that 0.1.0 or 0.2.0 stored has only the hash `request`, so this searches for the fields that gave that hash.
    """
    if pin.origin:
        return pin
    spec = model.spec
    uris = [spec.validation.samples_uri, *(r.revision.validation.samples_uri for r in model.status.history.releases)]
    for sha256, digest, uri, protocol in product(
        dict.fromkeys([spec.sha256, None, pin.digest, pin.model_digest]),
        dict.fromkeys([spec.digest, None, pin.digest, pin.model_digest]),
        dict.fromkeys([*uris, None]),
        (None, "openai"),
    ):
        validation = spec.validation.replace(samples_uri=uri)
        then = model.replace(spec=spec.replace(sha256=sha256, digest=digest, validation=validation, protocol=protocol))
        if then.source_request == pin.request:
            is_of_graph_alone = sha256 and sha256.lower() not in (pin.digest, pin.model_digest)
            return pin.replace(
                origin=model_origin(then),
                sha256=sha256.lower() if sha256 and is_of_graph_alone else None,
                samples=PinnedSamples(origin=samples_origin(then, uri)) if uri else None,
            )
    return pin


def _pin_of(revision: Revision, model: InferenceModel) -> PinnedSource:
    """Reconstructs the pin of a release whose own was replaced before an upgrade, and so is not remembered."""
    uri = revision.validation.samples_uri
    return PinnedSource(
        request="",
        digest=revision.source_digest,
        model_digest=revision.model_digest,
        checkpoint=revision.checkpoint,
        members=revision.members,
        samples=PinnedSamples(origin=samples_origin(model, uri), digest=revision.samples_digest) if uri else None,
    )
