# Tensor product attention: a token's keys and values have a low rank, by default 2.
model:
  attention: tpa
