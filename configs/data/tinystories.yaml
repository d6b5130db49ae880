# A row is a story.
data:
  source: roneneldan/TinyStories
  validation_split: validation
