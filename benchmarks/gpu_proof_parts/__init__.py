"""The parts of `python -m benchmarks.gpu_proof`, and the means to run each in a process of its own."""
