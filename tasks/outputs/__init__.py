"""Files that a run writes outside its run folder, which a rerun must not overwrite.

A location is a path as the run's config or code spells it. `locations` finds them, `outputs` works out which
ones the run wrote to, and `redirect` gives a rerun private copies of those.
"""
