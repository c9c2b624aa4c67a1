"""The Prefect server, worker and deployments that Reprise can run for its user."""
