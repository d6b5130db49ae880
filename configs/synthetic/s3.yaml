# Products of permutations of three things in sequences of 24 tokens, scored up to 64.
model:
  class_path: Recall
  shape: {layers: 1, width: 32, heads: 8, head_dim: 8, ffn_width: 64, tie_embeddings: false}
  optimizer: {lr: 0.01, weight_decay: 0.1}
  document_mask: false
data:
  class_path: S3
  context: 24
  beyond: 64
  validation_size: 256
trainer:
  max_steps: 700
sample_tokens: 0
