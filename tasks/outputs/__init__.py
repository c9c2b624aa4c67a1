"""Places outside its folder that a run writes to. A rerun must leave those as they are."""
