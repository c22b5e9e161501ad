"""The work of each kind of job: a module named as its `JobKind`, with a `work` function."""
