"""The validation rules of a spec that depend on its router."""

from pydantic.alias_generators import to_snake

from enginefleet.api.schema import ValidationRule
from enginefleet.api.spec.router import MAX_ROUTED_PODS


def _needs_router(field: str) -> ValidationRule:
    return ValidationRule(
        "needs the router, which router.enabled turns off",
        f"!has(self.{field}) || !has(self.router) || self.router.enabled",
        lambda spec: getattr(spec, to_snake(field)) is None or spec.router_settings.enabled,
        field=field,
    )


ROUTER_RULES = (
    _needs_router("canaryTrafficPercent"),
    _needs_router("sleepAfterSeconds"),
    # A larger model that does not ask for the router serves without it.
    ValidationRule(
        f"must be at most {MAX_ROUTED_PODS} with the router",
        f"self.replicas <= {MAX_ROUTED_PODS} || !((has(self.router) && self.router.enabled)"
        " || has(self.canaryTrafficPercent) || has(self.sleepAfterSeconds))",
        lambda spec: (
            spec.replicas <= MAX_ROUTED_PODS
            or not (
                (spec.router and spec.router.enabled)
                or spec.canary_traffic_percent is not None
                or spec.sleep_after_seconds
            )
        ),
        field="replicas",
    ),
)
