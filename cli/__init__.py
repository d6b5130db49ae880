"""The `lightning` command: parsing and printing."""
