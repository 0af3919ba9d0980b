"""The `enginefleet` command. To keep start-up fast, a subcommand imports heavy libraries only when it runs."""
