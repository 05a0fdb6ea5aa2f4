name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    steps:
      - uses: actions/checkout@v4
      - name: Fail if the tag is not the package's version
        run: test "$GITHUB_REF_NAME" = "v$(python -c "import runpy; print(runpy.run_path('xpunorm/_version.py')['__version__'])")"
      - name: Build the wheels, and run each in a new environment
        run: make install-check && make windows ARGS=--quick
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
          if-no-files-found: error

  # Apart, so that nothing that the build installs can write to the repository.
  attach:
    needs: wheel
    runs-on: ubuntu-latest
    permissions:
      contents: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: gh release view "$GITHUB_REF_NAME" || gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes
      - run: gh release upload "$GITHUB_REF_NAME" dist/* --clobber
