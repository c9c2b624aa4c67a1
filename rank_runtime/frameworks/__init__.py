"""What Reprise adds to programs that were not written for it: Lightning, the Hugging Face Trainer, Hydra and others.

No module here imports a framework before the user's code has.
"""
