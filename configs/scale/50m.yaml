# A model of 51M parameters on 0.5B tokens of FineWeb-Edu: small enough to repeat many times on one GPU.
model:
  compile: gpu
  shape: {layers: 8, width: 512, heads: 8, ffn_width: 1408}
  optimizer: {lr: 0.003, momentum: 0.95}
  schedule: {warmup_steps: 100, decay_share: 0.2}
data:
  source: HuggingFaceFW/fineweb-edu
  subset: sample-10BT
  tokenizer: openai-community/gpt2
  vocab_size: 50304
  token_limit: 600000000
  validation_bytes: 20000000
  context: 1024
  batch_size: 256
trainer:
  max_steps: 2000
  val_check_interval: 200
micro_batch_size: 32
