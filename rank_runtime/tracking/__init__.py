"""The channels through which a rank reports: heartbeat, metric rows, telemetry, S3 uploads and W&B."""
