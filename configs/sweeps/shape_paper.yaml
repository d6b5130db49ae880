# Figure 5 of Kaplan et al. (arXiv 2001.08361) at its sizes. The corpus and the budgets are attnlab's choices.
base: scale/lrkv_128m
set:
  model.attention: mha
  model.shape: {layers: 16, width: 512, heads: 8, head_dim: null}
  data.context: 1024
  data.batch_size: 512
seeds: [0]
baseline: standard
arms:
  standard: {seeds: [0, 1, 2]}
  size:
    model.shape: [{layers: 4, width: 128}, {layers: 8, width: 256}, {layers: 24, width: 1024}]
    trainer.max_steps: [1250, 2500, 5000]
  8_heads: {shape.ffn_ratio: [0.5, 1, 2, 4, 8, 16, 32]}
  head_dim_64: {model.shape.head_dim: 64, shape.ffn_ratio: [0.5, 1, 2, 4, 8, 16, 32]}
  N_50M: {shape.aspect_ratio: [8, 32, 128, 512, 2048]}
  N_274M: {model.shape: {layers: 22, width: 1024, heads: 16}, shape.aspect_ratio: [8, 32, 128, 512, 2048]}
  N_1.5B: {model.shape: {layers: 48, width: 1600, heads: 25}, shape.aspect_ratio: [8, 32, 128, 512, 2048]}
  width_256: {model.shape: {layers: 32, width: 256}, shape.head_dim: [8, 16, 32, 64, 128, 256]}
  width_512: {model.shape: {layers: 8, width: 512}, shape.head_dim: [8, 16, 32, 64, 128, 256]}
  width_1024: {model.shape: {layers: 2, width: 1024}, shape.head_dim: [8, 16, 32, 64, 128, 256]}
