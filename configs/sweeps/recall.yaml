# Recall against the number of pairs, for three caches and three fixed states. It suits a CPU.
base: recall/mixed
seeds: [0, 1, 2]
baseline: mha
arms:
  mha: {label: MHA, model.attention: mha}
  gqa: {label: GQA, model.attention: gqa}
  mla: {label: MLA, model.attention: mla}
  linear: {label: Linear attention, model.attention: linear}
  gated_deltanet: {label: Gated DeltaNet, model.attention: gated_deltanet}
  small_state: {label: "Gated DeltaNet, one head of 8", model.attention: gated_deltanet, model.shape: {heads: 1, head_dim: 8}}
