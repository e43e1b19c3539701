site_name: kgrad
theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.footer, content.code.copy]
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: |
  /examples/
  /kgrad/
  licence.md
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
nav:
  - Start:
      - index.md
      - porting.md
  - Tutorials:
      - tutorials/first-model.md
      - tutorials/own-gradient.md
      - tutorials/explain.md
      - tutorials/training.md
      - tutorials/equation.md
  - Guides:
      - custom-gradients.md
      - checking.md
      - layers.md
      - derivatives.md
      - attributions.md
      - pretrained.md
      - language-models.md
      - weights.md
      - regularizers.md
      - training.md
      - methods.md
      - physics.md
      - saving.md
      - troubleshooting.md
  - Examples: examples.md
  - Reference:
      - api.md
      - api/rules.md
      - api/derivatives.md
      - api/ops.md
      - api/attributions.md
      - api/weights.md
      - api/layers.md
      - api/regularizers.md
      - api/training.md
      - api/export.md
      - assumptions.md
      - operators.md
      - performance.md
  - Project:
      - changelog.md
      - contributing.md
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 2
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            filters: ["!^_"]
            # Shared keywords are listed on one line; the tests check that none is left out.
            docstring_options: { warnings: false }
