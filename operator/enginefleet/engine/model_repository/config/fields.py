"""Applies `field_table.py` to a configuration: refuses it, strips it for an engine, or warns of what changes."""

import posixpath
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.model_repository.config.field_table import (
    FIELD_RULES,
    UNKNOWN_FIELD_RULES,
    FieldRule,
    FieldRules,
    Handling,
)
from enginefleet.engine.model_repository.config.pbtxt import Config, invalid
from enginefleet.engine.model_repository.report import Note
from enginefleet.engine.triton.config import CONFIG_FILE
from enginefleet.serving.command import REPOSITORY_DIRECTORY

_LEFT_OUT = (Handling.REWRITTEN, Handling.OPTION, Handling.DROPPED)
_MAX_PATH_LENGTH = 1024


@dataclass(frozen=True)
class StatedField:
    """A field, or an entry of a map, that a configuration sets."""

    path: str
    value: Any
    rule: FieldRule
    remove: Callable[[], object]

    @property
    def name(self) -> str:
        """The path for a message. An accelerator's whole path would fill a line."""
        return self.path.removeprefix("optimization.execution_accelerators.")


def stated_fields(message: Any, *, for_engine: bool, prefix: str = "") -> Iterator[StatedField]:
    """Yields each field that is set, parents first, but nothing inside one that is dropped, warned of or refused."""

    def rule_of(rules: FieldRules) -> FieldRule:
        return rules.engine if for_engine else rules.unchanged

    for field, value in message.ListFields():
        path = prefix + field.name
        rule = rule_of(FIELD_RULES.get(path, UNKNOWN_FIELD_RULES))
        yield StatedField(path, value, rule, partial(message.ClearField, field.name))
        if rule.handling not in (Handling.WORKS, Handling.REWRITTEN) or not field.message_type:
            continue
        if other_keys := FIELD_RULES.get(f"{path}[*]"):
            for key in sorted(value):
                own = rule_of(FIELD_RULES.get(f"{path}[{key}]", other_keys))
                text = getattr(value[key], "string_value", value[key])
                yield StatedField(f"{path}[{key}]", text, own, partial(value.pop, key))
            continue
        is_map = field.message_type.GetOptions().map_entry
        for inner in value.values() if is_map else [value] if hasattr(value, "ListFields") else value:
            if hasattr(inner, "ListFields"):
                yield from stated_fields(inner, for_engine=for_engine, prefix=f"{path}.")


def check_servable(config: Config) -> None:
    """Raises if the configuration has a field that no pod can serve."""
    for stated in stated_fields(config, for_engine=False):
        if stated.rule.handling is Handling.REFUSED:
            raise invalid(f"{CONFIG_FILE} has {stated.name}, but {stated.rule.why}")


def check_for_engine(config: Config) -> None:
    """Raises if the configuration has a field that only ONNX Runtime can serve."""
    for stated in stated_fields(config, for_engine=True):
        if stated.rule.handling is Handling.NEEDS_ONNX_RUNTIME:
            message = f"its {CONFIG_FILE} has {stated.name}, and {stated.rule.why}"
            raise Failure(Reason.UNSUPPORTED_DATA_TYPE, message)


def strip_for_engine(config: Config) -> None:
    for stated in reversed([*stated_fields(config, for_engine=True)]):
        if stated.rule.handling in _LEFT_OUT:
            stated.remove()


def field_notes(config: Config, files: Collection[str], *, for_engine: bool) -> Iterator[Note]:
    """Yields a warning for each field that does not work as before. `files` are those of the pod's repository."""
    for stated in stated_fields(config, for_engine=for_engine):
        if stated.rule.handling in (Handling.DROPPED, Handling.WARNED):
            yield Note(stated.name, stated.rule.why)
        elif stated.rule.handling is Handling.PATH:
            for text in [stated.value] if isinstance(stated.value, str) else stated.value:
                if why := _why_not_found(text, files):
                    yield Note(stated.name, why)


def _why_not_found(text: str, files: Collection[str]) -> str | None:
    """Says why a pod cannot open this path. Returns None if it can, or if the text is not a path."""
    if len(text) > _MAX_PATH_LENGTH or "://" in text or text.startswith("$$TRITON_MODEL_DIRECTORY") or "/" not in text:
        return None
    parts, firsts = posixpath.normpath(text).split("/"), {file.partition("/")[0] for file in files}
    tails = ("/".join(parts[start:]) for start, part in enumerate(parts) if part in firsts)
    own = next((tail for tail in tails if any(f"{file}/".startswith(f"{tail}/") for file in files)), None)
    if own and (text.startswith(("/", ".")) or "/" in own):
        there = f"{REPOSITORY_DIRECTORY}/{own}"
        return None if "/".join(parts) == there else f"in the pod, {text!r} is the relative path {there!r}: write that"
    if text.startswith(("/", "./", "../")):
        return f"{text!r} is not in the repository, so the pod has it only if the runtime's image does"
    return None
