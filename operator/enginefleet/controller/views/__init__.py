"""Views: the few fields that the operator keeps of each kind of object.

Two views are equal when nothing that matters has changed, so a heartbeat triggers no reconcile.
"""

from enginefleet.controller.views.gpu_node import GpuNodeView
from enginefleet.controller.views.node import GUARD_ANNOTATION, SCALE_DOWN_GUARDS, Node
from enginefleet.controller.views.owned import OwnedObject
from enginefleet.controller.views.pod import Pod, Role

__all__ = ["GUARD_ANNOTATION", "SCALE_DOWN_GUARDS", "GpuNodeView", "Node", "OwnedObject", "Pod", "Role"]
