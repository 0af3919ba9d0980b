"""The rules of a spec that depend on its router."""

from pydantic.alias_generators import to_snake

from enginefleet.api.router import MOST_ROUTED_PODS
from enginefleet.api.schema import Rule

_HAS_ROUTER = "(has(self.router) && self.router.enabled)"


def _needs_router(field: str) -> Rule:
    return Rule(
        "needs router.enabled: true",
        f"!has(self.{field}) || {_HAS_ROUTER}",
        lambda spec: getattr(spec, to_snake(field)) is None or spec.router_settings.enabled,
        field=field,
    )


TRAFFIC_RULES = (
    _needs_router("canaryTrafficPercent"),
    _needs_router("sleepAfterSeconds"),
    Rule(
        f"must be at most {MOST_ROUTED_PODS} with the router",
        f"!{_HAS_ROUTER} || self.replicas <= {MOST_ROUTED_PODS}",
        lambda spec: not spec.router_settings.enabled or spec.replicas <= MOST_ROUTED_PODS,
        field="replicas",
    ),
)
