# Recall of keys and values that have one to three tokens.
model:
  class_path: Recall
  shape: {layers: 2, width: 64, heads: 4, ffn_width: 64, tie_embeddings: false}
  optimizer: {muon_lr: 0.005, lr: 0.00375}
  document_mask: false
data:
  class_path: FuzzyRecall
  context: 48
  batch_size: 16
trainer:
  max_steps: 1600
sample_tokens: 0
