# One or two links of a cycle of ten nodes.
model:
  class_path: Recall
  shape: {layers: 2, width: 64, heads: 4, ffn_width: 64, tie_embeddings: false}
  optimizer: {muon_lr: 0.005, lr: 0.00375}
  document_mask: false
data:
  class_path: MultiHop
  context: 36
  batch_size: 16
trainer:
  max_steps: 1200
sample_tokens: 0
