# Fails a change that slows the engine. docs/guard-speed.md says how to use it in another repository.
name: speed

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: speed-${{ github.ref }}
  cancel-in-progress: true

jobs:
  speed:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2 # a pull request's merge commit, and the base that is its first parent
          persist-credentials: false

      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: requirements/pinned.txt

      - name: Install
        run: pip install --constraint requirements/pinned.txt --editable .

      - name: Counters against the committed baseline
        run: |
          mkdir -p results
          tritium bench counters --output results/counters.json
          tritium compare perf/baselines/counters.json results/counters.json \
            --output results/counters.md --output results/counters.html

      - name: Timings against the base, in turns on this runner
        if: ${{ !cancelled() && github.event_name == 'pull_request' }}
        run: |
          tritium compare HEAD~1 HEAD --suite engine --workload short --workload prefix \
            --output results/engine.md --output results/engine.html

      - name: Show the reports
        if: ${{ !cancelled() }}
        run: find results -name '*.md' -exec cat {} + >> "$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: speed
          path: results
