"""Real operator processes take turns. The API server's audit log is the witness."""

import signal
from itertools import groupby

from e2e.bench.scale_stage import NAMESPACE, open_stage
from e2e.cluster.shell import in_parallel, wait_until
from enginefleet.api.names import SM_LABEL
from enginefleet.controller.election import LEASE_NAME
from enginefleet.kube.kinds import LEASE, NODE


def test_replicas_never_act_at_once_and_one_takes_over_from_the_stopped_and_the_dead():
    with open_stage() as stage:
        api = stage.api
        api.create(NODE, NODE.manifest({"name": "n"}))

        def who_acts():
            """Gives the node a label that any acting operator takes away."""
            earlier = len(stage.writes())
            api.merge(NODE, "", "n", {"metadata": {"labels": {SM_LABEL: "1"}}})
            try:
                # Longer than the operator's relist takes to mend a watch that has missed the label.
                wait_until("an operator to act", lambda: stage.writes()[earlier:], 180)
            except TimeoutError as error:
                for name, process in replicas.items():
                    error.add_note(f"{name}, exit status {process.poll()}:\n{stage.log(name)}")
                raise
            return stage.writes()[earlier].operator

        def holder():
            return api.get(LEASE, NAMESPACE, LEASE_NAME)["spec"]["holderIdentity"]

        replicas = {"a": stage.start_operator("a")}
        turns = [who_acts()]
        replicas["b"], replicas["c"] = in_parallel(lambda: stage.start_operator("b"), lambda: stage.start_operator("c"))
        assert [who_acts() for _ in range(3)] == ["a"] * 3

        first_holder = holder()
        replicas["a"].send_signal(signal.SIGTERM)
        replicas["a"].wait()
        assert holder() != first_holder, "it must hand the lease back, so that nobody waits for it to run out"
        turns.append(who_acts())

        replicas[turns[-1]].send_signal(signal.SIGKILL)
        replicas[turns[-1]].wait()
        assert api.get(LEASE, NAMESPACE, LEASE_NAME)["spec"]["leaseDurationSeconds"] == 15
        turns.append(who_acts())

        assert sorted(turns) == ["a", "b", "c"]
        assert [operator for operator, _ in groupby(write.operator for write in stage.writes())] == turns
