# LRKV's "6.3B" size (O'Neill et al., arXiv 2601.11471): 32 layers, 32 heads, rank 54.
#
# The paper's baselines at this size are gqa with kv_heads 2 and mla with kv_rank 1024. The tokenizer, the
# tying of the embeddings, AdamW's rate and the training budget are attnlab's choices.
model:
  compile: gpu
  attention: {name: lrkv, rank: 54, qk_norm: true}
  shape: {layers: 32, width: 4096, heads: 32, head_dim: 128, ffn: gelu, tie_embeddings: false}
  optimizer: {lr: 0.003, muon_lr: 0.02, momentum: 0.95}
  schedule: {warmup_steps: 200, decay_share: 0.2}
data:
  source: HuggingFaceFW/fineweb-edu
  subset: sample-350BT
  tokenizer: openai-community/gpt2
  vocab_size: 50304
  token_limit: 104857600000
  context: 2048
  batch_size: 256
trainer:
  max_steps: 200000
  val_check_interval: 250
micro_batch_size: 4
