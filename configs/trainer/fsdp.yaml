# Parameters, gradients and optimizer state sharded over every GPU of the machine.
trainer:
  strategy: fsdp
