"""Tasks of lm-evaluation-harness, and attnlab's decoder as one of its models."""
