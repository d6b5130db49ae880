# LRKV's "128M" size (O'Neill et al., arXiv 2601.11471): 12 layers, 6 heads, rank 46.
#
# The paper's baselines at this size are gqa with kv_heads 3 and mla with kv_rank 128. The tokenizer, the
# tying of the embeddings, AdamW's rate and the training budget are attnlab's choices.
model:
  compile: gpu
  attention: {name: lrkv, rank: 46, qk_norm: true}
  shape: {layers: 12, width: 768, heads: 6, head_dim: 128, ffn: gelu, tie_embeddings: true}
  optimizer: {lr: 0.003, muon_lr: 0.02, momentum: 0.95}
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
  accumulate_grad_batches: 16
  val_check_interval: 250
