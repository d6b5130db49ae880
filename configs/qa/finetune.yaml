# Rates for fine-tuning a pretrained model. The defaults suit small models trained from scratch.
model:
  optimizer: {name: adamw, lr: 1e-4, weight_decay: 0}
sample_tokens: 0
