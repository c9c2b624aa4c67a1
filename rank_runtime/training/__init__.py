"""Inside a rank: the process group, seeds, steps, checkpoints and fingerprints."""
