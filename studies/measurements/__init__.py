"""What a sweep measures beside the loss. Each is a key of the sweep file, and a module of that name."""

# In the order in which they run.
KEYS = ("evaluate", "recall", "synthetic", "diversity", "bench")
