"""From the user's files and overrides to one validated config for each element.

`request.read_configs` drives it: `compose` reads the main file, `layers` merges further files and `sweeps`
entries into it, `overrides` applies the command line, and `resolve` fills in defaults and interpolations.
"""
