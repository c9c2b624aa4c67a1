"""Keeping a run's writes from other runs' files, and an element's from other elements'.

A *place* is an absolute path as the user's code knows it, with its links resolved. A *path* is where that file
really lies. `view` leads from one to the other, through `overlay` in a fenced run and through `owners` in a sweep.
`landlock` has the kernel stop what does not pass through the view.

In a rank the functions of `os` are replaced by ones that ask the view, so this package calls those of `posix`.
"""
