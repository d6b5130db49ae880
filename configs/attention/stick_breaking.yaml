# Stick-breaking attention: each key takes a share of what the newer ones have left.
model:
  attention: stick_breaking
