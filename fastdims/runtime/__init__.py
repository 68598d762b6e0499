"""Where and how the work runs: devices, precision, graphs, processes and progress."""
