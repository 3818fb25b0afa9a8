"""One module for each subcommand, with a typer `app`."""
