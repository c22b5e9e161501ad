"""The kernels that can stand in for a model's own code. `ops` has a file for each operation.

`selection` proves and times them, and `dispatch` sends each call to the one that was chosen.
"""
