"""Pure decisions over a snapshot of the cluster. Start at `plan_model` in `model.py`, or `plan_node` in `nodes.py`."""
