# EG-MLA against its gate's size and against layer groups, with MLA as the baseline. Small enough for a CPU.
base: quickstart
set:
  model.shape: {layers: 6, width: 96, heads: 4}
  data.validation_bytes: 200_000
  trainer.val_check_interval: null
  sample_tokens: 0
seeds: [0]
baseline: mla
arms:
  mla: {model.attention: mla, seeds: [0, 1, 2]}
  eg_mla: {model.attention: eg_mla, model.attention.gate_dim: [8, 32, 128, 512]}
  share_weights: &grouped
    model.attention: eg_mla
    model.attention.gate_dim: 32
    model.layer_groups.size: [0, 2, 4, 6]
    model.layer_groups.share: weights
  share_cache: {<<: *grouped, model.layer_groups.share: cache}
  share_gate: {<<: *grouped, model.layer_groups.share: gate}
