# Multi-head attention: a key and value head for each query head.
model:
  attention: mha
