"""The kernels that can stand in for a model's own code. Each file has one operation: where it matches, and its kernels.

`selection` proves and times them, and `dispatch` sends each call to the one that was chosen.
"""
