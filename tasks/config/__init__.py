"""From the user's files and overrides to one validated config."""
