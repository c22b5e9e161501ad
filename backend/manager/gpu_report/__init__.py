"""The GPU report: all that can only be learned on a GPU, in one command and one file. Each part is a process."""
