name: CI
on:
  push:
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        script:
          [lint, docs, test tensorflow, test jax, test torch, hub, floors, newest, package]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last of these is the default.
          python-version: |
            3.14
            3.11
      - run: bash .ci/install
      - run: bash .ci/${{ matrix.script }}
  # Each week, the newest release of each framework, since kgrad leans on their private names.
  latest:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        backend: [tensorflow, jax, torch]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m venv .venv && .venv/bin/pip install -e ".[test,jax,torch]"
      - run: bash .ci/test ${{ matrix.backend }}
