"""Python imports this as it starts, if this folder is on PYTHONPATH."""

import simulated_cuda

if simulated_cuda.is_on():
    simulated_cuda.turn_on_with_torch()
