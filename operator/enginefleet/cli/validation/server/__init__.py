"""What `enginefleet validate --server` does: a server-side dry run of a model and of the objects made from it."""
