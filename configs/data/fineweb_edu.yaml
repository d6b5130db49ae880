# FineWeb-Edu has no validation split, so a part of the stream is held out.
data:
  source: HuggingFaceFW/fineweb-edu
  subset: sample-10BT
  token_limit: 10000000000
