from unittest.mock import Mock

from enginefleet.controller.writer import Writer
from tests.unit.controller.world import World


def test_a_replica_that_loses_the_lease_stops_in_the_middle_of_a_step():
    world, kube = World(), Mock()
    kube.get.return_value = None
    Writer(kube, Mock(), may_write=lambda: not kube.method_calls).write(world.snapshot(), [world.plan], [])
    assert len(world.plan.objects) > 1
    assert len(kube.method_calls) == 1
