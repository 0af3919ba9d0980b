from enginefleet.controller.decide.sharing.consolidation import can_be_emptied
from enginefleet.controller.fleet import Share, ShareState
from tests.unit.controller.world import L4


def test_a_gpu_of_unknown_size_is_not_emptied():
    shares = {node: [Share("team", node, node, ShareState.MOVABLE, L4.replace(uuid=node), 600, 0)] for node in "ab"}
    assert not can_be_emptied("a", None, shares)
