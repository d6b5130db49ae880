# The six attentions at the "128M" size of LRKV's paper (O'Neill et al., arXiv 2601.11471).
base: scale/lrkv_128m
seeds: [0, 1, 2]
baseline: mha
match: {params: non_embedding, vary: ffn_width}
diversity: true
arms:
  mha: {model.attention: {name: mha, qk_norm: true}}
  gqa: {model.attention: {name: gqa, kv_heads: 3, qk_norm: true}}
  mqa: {model.attention: {name: mqa, qk_norm: true}}
  mla: {model.attention: {name: mla, kv_rank: 128}}
  eg_mla: {model.attention: {name: eg_mla, kv_rank: 128}}
  lrkv: {model.attention: {name: lrkv, rank: 46, qk_norm: true}}
