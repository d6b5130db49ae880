# Tensor product attention, in its variant TPA-KVonly: a token's keys and values have a low rank, by default 2.
model:
  attention: tpa
