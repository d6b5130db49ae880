# A model of about 1M parameters that a CPU trains, with nothing to download.
#
# The model is the default one: MHA, 4 layers of width 128, 4 heads, and a vocabulary of 2,048. It is not
# restated here, so that this file also goes with --model.pretrained and with any tokenizer.
data:
  context: 128
  batch_size: 16
trainer:
  max_steps: 200
  val_check_interval: 100
