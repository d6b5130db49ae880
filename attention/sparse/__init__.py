"""What the framework does for a layer that selects its keys: pooling, top-k and the indexer's loss."""
