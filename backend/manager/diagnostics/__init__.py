"""Trying a machine or a config out: `doctor`, the self-test and the dry run."""
