"""The reconcile loop: the work queue, and the code that runs a plan's lookups and writes."""
