"""`inspect`: the attention of each layer and head over a prompt, as one page."""
