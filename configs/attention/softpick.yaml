# Softpick: a rectified softmax.
model:
  attention: softpick
