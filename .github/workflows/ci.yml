name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.name }} torch
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: oldest, python: "3.11", torch: "torch==2.11.*" }
          - { name: newest, python: "3.12", torch: "torch" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run "$TORCH"
        env:
          TORCH: ${{ matrix.torch }}
          PIP_NO_CACHE_DIR: "1" # torch's CUDA build would fill the runner's disk twice
