# DeltaNet as in its paper: without a gate on the output.
model:
  attention: {name: deltanet, output_gate: false}
