"""The in-memory copy of the watched objects, its indexes, and the record of each model's last plan."""
