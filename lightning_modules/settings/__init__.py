"""From flags, configs and stored models to one frozen, complete config."""
