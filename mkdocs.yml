site_name: kgrad
theme: readthedocs
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: |
  examples/
  kgrad/
  licence.md
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
nav:
  - Overview: index.md
  - custom-gradients.md
  - checking.md
  - derivatives.md
  - regularizers.md
  - layers.md
  - attributions.md
  - pretrained.md
  - weights.md
  - physics.md
  - saving.md
  - porting.md
  - assumptions.md
  - operators.md
  - troubleshooting.md
  - performance.md
  - api.md
  - changelog.md
  - contributing.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            filters: ["!^_"]
            # Shared keywords are listed on one line; the tests check that none is left out.
            docstring_options: { warnings: false }
