"""Exact resume for a script that has a training loop of its own, and knows nothing of Reprise.

A resumed attempt runs the script from its start, through its first step. It then skips to the iterations at which the
checkpoint was saved, and gets back all that the training had changed since that first step.
"""
