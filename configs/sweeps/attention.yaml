# Six attentions at matched parameters over three seeds, with head diversity. Small enough for a CPU.
base: quickstart
set:
  model.shape.heads: 8
  data.validation_bytes: 200_000
  trainer.val_check_interval: 50
  sample_tokens: 0
seeds: [0, 1, 2]
baseline: mha
match: {params: non_embedding, vary: ffn_width}
diversity: true
arms:
  mha: {model.attention: mha}
  gqa: {model.attention: gqa, model.attention.kv_heads: 4}
  mqa: {model.attention: mqa}
  mla: {model.attention: mla}
  eg_mla: {model.attention: eg_mla}
  lrkv: {model.attention: lrkv, model.attention.rank: 6}
