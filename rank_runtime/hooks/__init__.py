"""Every patch of other people's code in a rank. `install.py` puts them in place. docs/architecture.md has a table."""
