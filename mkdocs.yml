# `make docs` builds the site into site/. Paths below start at the repository's root: see docs/site_hooks.py.
site_name: trainer-ext
strict: true
hooks: [docs/site_hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # a reader's browser then fetches nothing from elsewhere
  features: [navigation.sections, search.highlight, content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            preload_modules: [strategies]
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            docstring_section_style: list

nav:
  - Home: README.md
  - Tutorials:
      - docs/tutorial.md
      - docs/tutorial-trl.md
      - docs/from-deepspeed.md
  - Parallelism:
      - docs/which-layout.md
      - docs/sharding.md
      - docs/tensor-parallelism.md
      - docs/pipelines.md
      - docs/context-parallelism.md
      - docs/expert-parallelism.md
      - docs/convolutions.md
  - Guides:
      - docs/launching.md
      - docs/checkpoints.md
      - docs/memory.md
      - docs/speed.md
      - docs/own-code.md
      - docs/trl.md
      - docs/recipes.md
      - docs/data.md
      - docs/troubleshooting.md
      - docs/limits.md
      - docs/benchmarks.md
  - Reference:
      - docs/reference/api.md
      - docs/reference/arguments.md
      - docs/reference/commands.md
      - docs/reference/checkpoint-format.md
      - CHANGELOG.md
  - Contributing:
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/testing.md
