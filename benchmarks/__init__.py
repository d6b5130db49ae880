"""attnlab beside other tools. `make bench` runs `benchmarks.peers`."""
