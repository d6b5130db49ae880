site_name: attnlab
strict: true
hooks: [docs/mirror.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md]
# So that the pages also open from the disk, without a server.
use_directory_urls: false
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy, search.highlight]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
markdown_extensions: [pymdownx.superfences, {toc: {permalink: true, toc_depth: 3}}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            merge_init_into_class: true
            members_order: source
            separate_signature: true
            show_signature_annotations: true
            filters: ["!^_"]
            docstring_options: {warnings: false}
nav:
  - Overview: README.md
  - Start here:
      - docs/write-an-attention.md
      - docs/compare.md
      - docs/sparse-attention.md
      - docs/cache-policies.md
      - docs/conversion.md
  - Train:
      - docs/training.md
      - docs/data.md
      - docs/large-corpora.md
      - docs/distributed.md
      - docs/branching.md
      - docs/sweeps.md
      - docs/wandb.md
      - docs/python.md
  - Measure:
      - docs/evaluate.md
      - docs/qa.md
      - docs/recall.md
      - docs/synthetic-tasks.md
      - docs/reports.md
      - docs/generation.md
      - docs/inspection.md
      - docs/pathways.md
  - Reference:
      - docs/attentions.md
      - docs/configuration.md
      - docs/huggingface.md
      - docs/records.md
      - docs/plugins.md
      - docs/check.md
      - docs/kernels.md
      - docs/api.md
      - CHANGELOG.md
      - CONTRIBUTING.md
  - Results:
      - docs/studies.md
      - docs/performance.md
      - docs/gpu.md
