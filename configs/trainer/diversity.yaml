# Logs each layer's head diversity at every validation.
trainer:
  callbacks+: studies.diversity.HeadDiversity
