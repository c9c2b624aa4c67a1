"""The run folder: its layout, its schemas, its ledger and its copy on S3."""
