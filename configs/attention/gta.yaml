# Grouped-tied attention: one state for each group is its value and half of its key.
model:
  attention: gta
