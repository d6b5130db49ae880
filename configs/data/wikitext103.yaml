# A row of WikiText is a line, so each split is joined into one document.
data:
  source: Salesforce/wikitext
  subset: wikitext-103-raw-v1
  validation_split: validation
  documents: file
