# Pairs of heads, each the difference of two softmaxes.
model:
  attention: differential
