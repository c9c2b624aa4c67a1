"""New runs that are made from the record of an old one: reruns, replays, and resumes from S3."""
