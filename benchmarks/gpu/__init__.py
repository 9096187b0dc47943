"""`make gpu-check`: the GPU tests, a learning run and the benchmark, with no network."""
