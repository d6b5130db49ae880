# Both panels of EG-MLA's figure (Cai and Hou, arXiv 2509.16686) at its base size.
#
# The paper draws the second panel for a larger model, whose shape is not known to us.
base: scale/eg_mla_base
seeds: [0]
baseline: mla
arms:
  mla: {model.attention: {name: mla, kv_rank: 256, rope_dim: 64}, seeds: [0, 1, 2]}
  eg_mla: {model.attention.gate_dim: [64, 128, 256, 512, 1024, 2048]}
  share_weights: &grouped
    model.attention.gate_dim: 512
    model.layer_groups.size: [0, 2, 4, 6]
    model.layer_groups.share: weights
  share_cache: {<<: *grouped, model.layer_groups.share: cache}
  share_gate: {<<: *grouped, model.layer_groups.share: gate}
