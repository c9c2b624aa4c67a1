"""Talking to Slurm: its commands, its environment variables, its units and the network between its nodes."""
