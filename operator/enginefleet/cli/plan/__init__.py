"""Works out the pods that a load would need, for `enginefleet plan`."""
