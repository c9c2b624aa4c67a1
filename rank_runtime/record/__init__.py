"""The run folder: its layout, the formats of its files, and its ledger."""
