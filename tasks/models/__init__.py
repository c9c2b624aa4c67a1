"""What Reprise says about a run, as typed values: its summary, its verdict and its regression report."""
