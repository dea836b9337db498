"""One module a subcommand: parsing and printing only."""
