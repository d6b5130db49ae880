# Recall on 2 to 16 pairs at once. The few pairs teach the lookup, so that a model leaves the plateau.
model:
  class_path: Recall
  shape: {layers: 2, width: 64, heads: 4, ffn_width: 64}
  optimizer: {muon_lr: 0.005, lr: 0.00375}
  document_mask: false
data:
  class_path: MQAR
  pairs: [2, 4, 8, 16]
  vocab_size: 64
  batch_size: 16
  validation_size: 512
trainer:
  max_steps: 600
sample_tokens: 0
