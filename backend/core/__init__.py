"""The training core: the only code that imports torch. It is reached by starting a process."""
