"""How long a failover takes, on a clock that the test turns."""

from copy import deepcopy
from types import SimpleNamespace

from enginefleet.controller import election
from enginefleet.controller.election import Election


class Leases:
    """One Lease, as the API server would keep it."""

    lease = None

    def get(self, *_):
        return deepcopy(self.lease)

    def create(self, _, body):
        self.lease = {"metadata": {"resourceVersion": "1"}, "spec": body["spec"]}

    def merge(self, _kind, _namespace, _name, patch):
        version = int(self.lease["metadata"]["resourceVersion"]) + 1
        self.lease = {"metadata": {"resourceVersion": str(version)}, "spec": self.lease["spec"] | patch["spec"]}


def test_a_frozen_leader_stops_acting_before_another_starts_within_20_seconds(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(election, "time", SimpleNamespace(monotonic=lambda: clock.now))
    leases = Leases()
    frozen, standby = (Election(leases, "system", name) for name in ("frozen", "standby"))
    acting = []

    def campaign(replica, until):
        def wait(seconds):
            acting.append((frozen.is_leader(), standby.is_leader()))
            clock.now += seconds

        replica._stopping = SimpleNamespace(is_set=lambda: clock.now >= until, wait=wait)
        replica._campaign()

    campaign(frozen, until=1001)
    campaign(standby, until=1020)
    assert list(dict.fromkeys(acting)) == [(True, False), (False, False), (False, True)]


def test_no_answer_can_end_the_campaign():
    leases = Leases()
    answers = iter([{"no": "lease at all"}, None])
    leases.get = lambda *_: next(answers)
    replica = Election(leases, "system", "one")
    replica._stopping = SimpleNamespace(is_set=replica.is_leader, wait=lambda _: None)
    replica._campaign()
    assert leases.lease["spec"]["holderIdentity"] == "one"
