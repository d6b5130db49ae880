# LRKV's "2.5B" size (O'Neill et al., arXiv 2601.11471): 36 layers, 18 heads, rank 55.
#
# The paper's baselines at this size are gqa with kv_heads 6 and mla with kv_rank 384. The tokenizer, the
# tying of the embeddings, AdamW's rate and the training budget are attnlab's choices.
model:
  compile: gpu
  attention: {name: lrkv, rank: 55, qk_norm: true}
  shape: {layers: 36, width: 2304, heads: 18, head_dim: 128, ffn: gelu, tie_embeddings: false}
  optimizer: {lr: 0.003, muon_lr: 0.02, momentum: 0.95}
  schedule: {warmup_steps: 200, decay_share: 0.2}
data:
  source: HuggingFaceFW/fineweb-edu
  subset: sample-100BT
  tokenizer: openai-community/gpt2
  vocab_size: 50304
  token_limit: 41943040000
  context: 2048
  batch_size: 256
trainer:
  max_steps: 80000
  val_check_interval: 250
micro_batch_size: 4
