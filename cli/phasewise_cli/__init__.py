"""The `phasewise` command, local mode and the load generator."""
