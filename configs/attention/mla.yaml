# Multi-head latent attention, by default with a latent of a quarter of the width.
model:
  attention: mla
