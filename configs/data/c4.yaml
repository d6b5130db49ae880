# Both of C4's splits are far larger than a run needs, so only their starts are streamed.
data:
  source: allenai/c4
  subset: en
  token_limit: 10000000000
  validation_split: validation
  validation_bytes: 10000000
