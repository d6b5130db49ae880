# OpenWebText has no validation split, so a part of the stream is held out.
data:
  source: Skylion007/openwebtext
  token_limit: 10000000000
