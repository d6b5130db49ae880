# Loss against shape at a fixed size, and against size. Small enough for a CPU.
base: quickstart
set:
  model.shape: {layers: 4, width: 64, heads: 4, ffn: gelu}
  data.validation_bytes: 200_000
  trainer.val_check_interval: null
  sample_tokens: 0
seeds: [0]
baseline: standard
arms:
  standard: {seeds: [0, 1, 2]}
  size:
    model.shape: [{layers: 1, width: 32}, {layers: 2, width: 32}, {layers: 2, width: 48}, {layers: 4, width: 96}]
  4_heads: {shape.ffn_ratio: [0.5, 1.5, 4, 12]}
  head_dim_8: {model.shape: {heads: 8, head_dim: 8}, shape.ffn_ratio: [0.5, 1.5, 4, 12]}
  N_55k: {model.shape: {layers: 2, width: 48}, shape.aspect_ratio: [3, 8.5, 24, 68]}
  N_200k: {shape.aspect_ratio: [4, 16, 45, 128]}
  N_440k: {model.shape.width: 96, shape.aspect_ratio: [6, 24, 68, 192]}
  width_32: {model.shape: {layers: 16, width: 32}, shape.head_dim: [8, 16, 32]}
  width_64: {shape.head_dim: [4, 16, 64]}
  width_128: {model.shape: {layers: 1, width: 128}, shape.head_dim: [8, 32, 128]}
