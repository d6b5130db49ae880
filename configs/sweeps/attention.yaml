# Nineteen attentions at matched parameters, each at its own best rate, over three seeds. Small enough for a CPU.
base: scale/tiny
set: {sample_tokens: 0}
seeds: [0, 1, 2]
baseline: mha
match: {params: non_embedding, vary: ffn_width}
tune: {factors: [1, 2, 4]}
evaluate: {tasks: [position]}
diversity: true
arms:
  mha: {label: MHA, model.attention: mha}
  gqa: {label: GQA, model.attention: gqa, model.attention.kv_heads: 2}
  mqa: {label: MQA, model.attention: mqa}
  mla: {label: MLA, model.attention: mla}
  eg_mla: {label: EG-MLA, model.attention: eg_mla}
  lrkv: {label: LRKV, model.attention: lrkv, model.attention.rank: 4}
  alibi: {label: ALiBi, model.attention: alibi}
  forgetting: {label: Forgetting, model.attention: forgetting}
  value_residual: {label: Value residual, model.attention: value_residual}
  mamba2: {label: Mamba-2, model.attention: mamba2}
  gated_deltanet: {label: Gated DeltaNet, model.attention: gated_deltanet}
  hybrid: {label: "3:1 hybrid", model.attention: 3xgated_deltanet+gqa}
  dsa: {label: DSA, model.attention: dsa, model.attention.top_k: 32}
  moba: {label: MoBA, model.attention: moba, model.attention.top_k: 32, model.attention.block_size: 8}
  nsa: {label: NSA, model.attention: nsa, model.attention.top_k: 32}
  deltaproduct: {label: DeltaProduct, model.attention: deltaproduct, model.attention.conv_size: 4}
  rwkv7: {label: RWKV-7, model.attention: rwkv7}
  mesanet: {label: MesaNet, model.attention: mesanet}
  parallel: {label: GQA beside Mamba-2, model.attention: gqa&mamba2}
