# A whole copy of the model on every GPU of the machine.
trainer:
  strategy: ddp
