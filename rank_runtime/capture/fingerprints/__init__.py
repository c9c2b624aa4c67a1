"""Fingerprints of a rank's state, by which a rerun is compared with its original."""
