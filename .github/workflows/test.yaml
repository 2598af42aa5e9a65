name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # The last is the default. The replay tests use all three.
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.13
            3.12
            3.11
      # The tests create their own cluster, from tests/e2e/cluster/kind.yaml.
      - uses: helm/kind-action@v1
        with:
          install_only: true
      - run: .ci/run
