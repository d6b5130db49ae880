# Multi-head attention with a sigmoid gate on each head's result.
model:
  attention: gated
