"""What router pods find in the Secrets that they mount, as a test dictates."""

from enginefleet.controller.views.router import SecretState

_MISSING = SecretState(problem="missing", detail="it does not exist, or has no keys", usable=False)


class Secrets:
    def __init__(self):
        self.states = {}

    def of(self, router):
        volumes = (volume for volume in router["spec"]["volumes"] if "secret" in volume)
        return {volume["name"]: self.states.get(volume["secret"]["secretName"], _MISSING) for volume in volumes}
