"""The subcommands. Each imports what it runs only when it runs, so that a worker starts quickly."""
