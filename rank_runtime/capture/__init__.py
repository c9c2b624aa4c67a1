"""A rank's state: finding it, and making checkpoints and fingerprints of it."""
