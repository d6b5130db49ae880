# Mamba-2 in its paper's proportions: a state of 128 for each channel of twice the width.
model:
  attention: {name: mamba2, key_dim: 128, expand_v: 2}
