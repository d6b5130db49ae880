# One shared key and value head, with a low-rank correction for each query head.
model:
  attention: lrkv
