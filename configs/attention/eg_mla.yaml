# MLA with an embedding gate on its keys and values.
model:
  attention: eg_mla
