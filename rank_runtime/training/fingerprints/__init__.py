"""The evidence from which a rerun is judged, beside the logged values."""
