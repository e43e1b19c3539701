# The tools come from `.venv`, so the hook and CI use the same versions.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff and mypy
        entry: bash .ci/lint
        language: system
        types: [python]
        pass_filenames: false
