# The defaults of `lightning convert`. They suit a small model on a CPU.
model:
  init: fan_in
  optimizer: {name: adamw, lr: 3e-5, weight_decay: 0}
data:
  context: 256
  batch_size: 4
  validation_bytes: 40_000
trainer:
  max_steps: 100
sample_tokens: 0
