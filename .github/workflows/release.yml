name: Release
on:
  push:
    tags: ["v[0-9]*"]
permissions:
  contents: read
jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/install
      - name: The tag is the package's version
        run: test "$GITHUB_REF_NAME" = "v$(.venv/bin/python -c 'import kgrad; print(kgrad.__version__)')"
      - run: bash .ci/package dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
          if-no-files-found: error
