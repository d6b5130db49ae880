# EG-MLA's base model (Cai and Hou, arXiv 2509.16686): 12 layers of width 768, kv_rank 256.
#
# The attention's sizes come from summaries of the paper. The feed-forward, the corpus and the training
# budget are attnlab's choices. Compare with --model.attention=mha or --model.attention.kv_rank=64.
model:
  compile: gpu
  attention: {name: eg_mla, kv_rank: 256, rope_dim: 64, gate_dim: 256}
  shape: {layers: 12, width: 768, heads: 12, head_dim: 64}
  optimizer: {lr: 0.003, momentum: 0.95}
  schedule: {warmup_steps: 200, decay_share: 0.2}
data:
  source: HuggingFaceFW/fineweb-edu
  subset: sample-10BT
  tokenizer: openai-community/gpt2
  vocab_size: 50257
  token_limit: 2_700_000_000
  context: 2048
  batch_size: 256
trainer:
  max_steps: 5000
  accumulate_grad_batches: 16
  val_check_interval: 250
