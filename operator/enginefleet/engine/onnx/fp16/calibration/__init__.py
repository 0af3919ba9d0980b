"""Run the float graph on invented inputs, to find what FP16 would spoil that no rule foresees."""
