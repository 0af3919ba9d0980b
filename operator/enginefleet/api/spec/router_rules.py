"""The rules of a spec that depend on its router."""

from pydantic.alias_generators import to_snake

from enginefleet.api.schema import Rule
from enginefleet.api.spec.router import MOST_ROUTED_PODS


def _needs_router(field: str) -> Rule:
    return Rule(
        "needs the router, which router.enabled turns off",
        f"!has(self.{field}) || !has(self.router) || self.router.enabled",
        lambda spec: getattr(spec, to_snake(field)) is None or spec.router_settings.enabled,
        field=field,
    )


TRAFFIC_RULES = (
    _needs_router("canaryTrafficPercent"),
    _needs_router("sleepAfterSeconds"),
    # A larger model that does not ask for the router serves without it.
    Rule(
        f"must be at most {MOST_ROUTED_PODS} with the router",
        f"self.replicas <= {MOST_ROUTED_PODS} || !((has(self.router) && self.router.enabled)"
        " || has(self.canaryTrafficPercent) || has(self.sleepAfterSeconds))",
        lambda spec: (
            spec.replicas <= MOST_ROUTED_PODS
            or not (
                (spec.router and spec.router.enabled)
                or spec.canary_traffic_percent is not None
                or spec.sleep_after_seconds
            )
        ),
        field="replicas",
    ),
)
