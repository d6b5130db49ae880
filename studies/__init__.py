"""Studies built on trained models."""
