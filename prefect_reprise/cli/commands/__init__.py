"""One function for each verb. Its docstring is the verb's `--help`."""
