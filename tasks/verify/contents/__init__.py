"""Reading what a file holds, in memory that does not grow with the file. Nothing in a file is ever run."""
