# Grouped-query attention, by default with half as many key and value heads.
model:
  attention: gqa
