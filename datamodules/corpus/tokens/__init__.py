"""A corpus as tokens in the cache: how they are made or imported, and how they are stored."""
