"""Records each change of phase that the operator stores in a model's status."""

from enginefleet.api.model_status import History
from enginefleet.api.phases import SLEEP_TRANSITIONS, TRANSITIONS, phase_of, sleep_phase_of
from enginefleet.kube import kinds


class PhaseLog:
    def __init__(self, api):
        self.transitions = []
        self._api, self._set_status = api, api.set_status
        api.set_status = self._record

    def check(self):
        undeclared = [pair for pair in self.transitions if pair not in TRANSITIONS and pair not in SLEEP_TRANSITIONS]
        assert not undeclared, f"api/phases.py does not declare {undeclared}"

    def _record(self, kind, metadata, status):
        if kind == kinds.INFERENCE_MODEL:
            stored = self._api.get(kind, metadata.namespace, metadata.name).get("status", {})
            before, after = stored.get("history", {}), status.get("history", {})
            if before != after:
                before, after = History.model_validate(before), History.model_validate(after)
                pairs = ((derive(before), derive(after)) for derive in (phase_of, sleep_phase_of))
                self.transitions += [(old, new) for old, new in pairs if old != new]
        return self._set_status(kind, metadata, status)
