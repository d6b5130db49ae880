# Eight tokens among filler, to be given in their order.
model:
  class_path: Recall
  shape: {layers: 2, width: 64, heads: 4, ffn_width: 64, tie_embeddings: false}
  optimizer: {muon_lr: 0.005, lr: 0.00375}
  document_mask: false
data:
  class_path: SelectiveCopy
  context: 32
  batch_size: 16
trainer:
  max_steps: 600
sample_tokens: 0
