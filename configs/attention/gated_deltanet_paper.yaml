# Gated DeltaNet in its authors' proportions: values twice as wide as the keys.
model:
  attention: {name: gated_deltanet, expand_k: 0.75, expand_v: 1.5}
