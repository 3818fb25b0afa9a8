"""The subcommands that read the history."""
