"""The view of a Deployment, Service or other object that the operator owns."""

from dataclasses import dataclass

from enginefleet.api.names import ROLE_LABEL
from enginefleet.api.schema import Json, Metadata
from enginefleet.controller.views.raw import condition, metadata_of, with_interned_files


@dataclass(frozen=True, slots=True)
class OwnedObject:
    """Any object other than a pod that the operator owns."""

    metadata: Metadata
    spec: Json
    phase: str | None = None
    cannot_create_pods: str | None = None
    """The message of a Deployment's ReplicaFailure condition."""
    finalizers: tuple[str, ...] = ()

    @property
    def role(self) -> str | None:
        return self.metadata.labels.get(ROLE_LABEL)

    @classmethod
    def parse(cls, raw: Json) -> "OwnedObject":
        status, spec = raw.get("status", {}), raw.get("spec", {})
        if "metadata" in (template := spec.get("template", {})):
            spec = spec | {"template": template | {"metadata": with_interned_files(template["metadata"])}}
        return cls(
            metadata=metadata_of(raw).replace(generation=0),
            spec=spec,
            phase=status.get("phase"),
            cannot_create_pods=condition(status, "ReplicaFailure").get("message"),
            finalizers=tuple(raw["metadata"].get("finalizers", ())),
        )
