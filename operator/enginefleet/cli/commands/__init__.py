"""One module for each subcommand: its options, its output and its exit status."""
