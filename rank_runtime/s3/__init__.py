"""The copy of a run on S3."""
