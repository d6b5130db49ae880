"""From a plan to finished runs: the rounds, their jobs, and where those run."""
