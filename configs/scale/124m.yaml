# The 124M shape of GPT-2 at context 2,048: a GPU's benchmark, or a first real pretraining.
model:
  compile: gpu
  shape: {layers: 12, width: 768, heads: 12, ffn_width: 2048}
  optimizer: {lr: 0.003, momentum: 0.95}
  schedule: {warmup_steps: 200, decay_share: 0.2}
data:
  source: HuggingFaceFW/fineweb-edu
  subset: sample-10BT
  tokenizer: openai-community/gpt2
  vocab_size: 50304
  token_limit: 2621440000
  context: 2048
  batch_size: 256
trainer:
  max_steps: 5000
  val_check_interval: 250
micro_batch_size: 16
