"""The base of every API type, and the rules that both the API server and pydantic enforce."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic.alias_generators import to_camel

Json = dict[str, Any]


@dataclass(frozen=True)
class ValidationRule:
    """One check, written twice: in CEL for the API server, and in Python for `enginefleet validate`."""

    message: str
    cel: str
    holds: Callable[[Any], bool]
    field: str | None = None


class RuleError(ValueError):
    def __init__(self, rule: ValidationRule) -> None:
        super().__init__(rule.message)
        self.rule = rule


def _add_rules(schema: Json, kind: type["Schema"]) -> None:
    if kind.rules:
        schema["x-kubernetes-validations"] = [
            {"rule": rule.cel, "message": rule.message} | ({"fieldPath": f".{rule.field}"} if rule.field else {})
            for rule in kind.rules
        ]


class Schema(BaseModel):
    """An immutable API type, whose fields are camelCase in JSON."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        frozen=True,
        use_attribute_docstrings=True,
        json_schema_extra=_add_rules,
        defer_build=True,
    )

    rules: ClassVar[tuple[ValidationRule, ...]] = ()

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        for rule in self.rules:
            if not rule.holds(self):
                raise RuleError(rule)
        return self

    def to_json(self) -> Json:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)

    def without_defaults(self) -> Json:
        """Returns the form that is hashed, so that a new field changes no hash while it has its default."""
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)

    def replace(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


class OwnerReference(Schema):
    kind: str
    name: str
    uid: str


class Metadata(Schema):
    name: str
    namespace: str = ""
    uid: str = ""
    generation: int = 0
    resource_version: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[OwnerReference] = []
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None


class Resource(Schema):
    metadata: Metadata

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def namespace(self) -> str:
        return self.metadata.namespace
