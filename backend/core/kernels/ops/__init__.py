"""One file for each operation that has a kernel, and what those files share."""
