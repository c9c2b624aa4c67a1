"""Making the program's files those of an unbroken run.

A rank leaves a `trail` of what it writes. From that the supervisor makes a `plan` for the next attempt. While that one
starts up, what the earlier ones made is `hidden` from it, and at its restore the files are `put_back` as they were at
the checkpoint. All paths here are the disk's own, below any overlay.
"""
