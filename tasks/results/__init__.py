"""What runs have achieved, for `reprise results` and for notebooks. Nothing here loads Prefect or torch."""
