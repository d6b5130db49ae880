# FSDP for a model that no single rank can hold, with sharded checkpoints and recomputed activations.
model:
  activation_checkpointing: true
trainer:
  strategy: fsdp
sharded_checkpoints: true
