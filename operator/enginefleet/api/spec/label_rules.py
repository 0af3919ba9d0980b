"""The API server's rules for labels and names, for the fields of a spec that end up as such or in selectors."""

import re
from typing import Annotated

from pydantic import Field
from pydantic.alias_generators import to_camel

from enginefleet.api.schema import ValidationRule

_DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_WORD = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_KEY = f"({_DNS_LABEL}([.]{_DNS_LABEL})*/)?{_WORD}"
_LONG_PREFIX = "[^/]{254}"
_KEY_FORM = "after any DOMAIN/, must be up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"
OBJECT_NAME_PATTERN = f"^{_DNS_LABEL}([.]{_DNS_LABEL})*$"

LabelKey = Annotated[str, Field(max_length=317)]
LabelValue = Annotated[str, Field(max_length=63, pattern=f"^({_WORD})?$")]
ObjectName = Annotated[str, Field(max_length=253, pattern=OBJECT_NAME_PATTERN)]


def _is_key(text: str) -> bool:
    return bool(re.fullmatch(f"(?!{_LONG_PREFIX}){_KEY}", text))


def _is_key_in_cel(variable: str) -> str:
    return f"{variable}.matches('^{_KEY}$') && !{variable}.matches('^{_LONG_PREFIX}')"


def key_rule(field: str) -> ValidationRule:
    """Builds the rule for a field that holds a label's key."""
    return ValidationRule(
        f"the name, {_KEY_FORM}", _is_key_in_cel(f"self.{field}"), lambda owner: _is_key(getattr(owner, field)), field
    )


def map_keys_rule(field: str) -> ValidationRule:
    """Builds the rule for a field that maps the keys of labels or annotations to values."""
    name = to_camel(field)
    return ValidationRule(
        f"each name, {_KEY_FORM}",
        f"!has(self.{name}) || self.{name}.all(key, {_is_key_in_cel('key')})",
        lambda owner: all(map(_is_key, getattr(owner, field) or {})),
        name,
    )
