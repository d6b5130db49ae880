# Sigmoid attention: each key is weighed by itself.
model:
  attention: sigmoid
