"""xformers' kernels: for a whole pass, inside a compiled block, and for a decoding step."""
