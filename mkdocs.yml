site_name: nlpexp
strict: true
use_directory_urls: false # so that site/index.html opens without a server
hooks: [scripts/mkdocs_hooks.py]

theme:
  name: readthedocs
  highlightjs: false # it is loaded from a CDN

nav:
  - index.md
  - tour.md
  - tickets.md
  - Experiments: [settings.md, hydra.md, runs.md, sweeps.md, clusters.md, gpu.md]
  - Data: [data.md, labelled-data.md, python.md]
  - Models:
      - language-models.md
      - ngrams.md
      - using-language-models.md
      - word-vectors.md
      - using-vectors.md
      - labelled-models.md
      - tagging.md
      - parsing.md
      - classifying-and-answering.md
      - transformers.md
      - distillation.md
  - Extending: [extending.md, tasks.md, callbacks.md, architecture.md]
  - Reference: [api.md, results.md, CHANGELOG.md]

not_in_nav: source/

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
