"""Where supervisors start, and keeping enough of them alive."""
