"""Move a directory of files between pods: a source from its fetcher, or a source or engine from a peer."""
