"""The `enginefleet` command. Heavy libraries are imported by the subcommand that needs them."""
