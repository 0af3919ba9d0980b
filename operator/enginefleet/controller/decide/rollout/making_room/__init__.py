"""Makes room for a new pod when no GPU or quota is free, by stopping one old pod or by waiting for one."""
