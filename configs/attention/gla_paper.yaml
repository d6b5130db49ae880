# GLA in its paper's proportions: four heads, with keys half as wide as the values.
model:
  attention: {name: gla, heads: 4, expand_k: 0.5}
