"""On the path of a process, this gives it and all that it starts the simulated GPUs."""

from support import simulated_cuda

simulated_cuda.start_for_this_program()
