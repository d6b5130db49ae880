# Multi-query attention: one key and value head.
model:
  attention: mqa
