# Fails a change that slows the engine. Another repository can call this workflow: see docs/guard-speed.md.
name: speed

on:
  pull_request:
  push:
    branches: [main]
  workflow_call:
    inputs:
      tritium:
        description: What pip installs tritium from, which is a git URL such as git+https://HOST/PATH@COMMIT, or a path.
        type: string
        required: true
      constraints:
        description: A pip constraints file that pins torch, Triton and numpy.
        type: string
      python-version:
        description: The version of Python.
        type: string
        default: "3.11"
      model:
        description: The model of the counters and the timings.
        type: string
      plugins:
        description: Plugin files or modules, one a line.
        type: string
      tuning-dir:
        description: A folder of tuning tables, for the predictions and the timings.
        type: string
      counters-baseline:
        description: A result file of `bench counters`. Without one, nothing is counted.
        type: string
      predicted-baseline:
        description: A result file of `bench predicted`. Without one, nothing is predicted.
        type: string
      predicted-filters:
        description: Globs over the predictions, one a line. Without any, all are made.
        type: string
      workloads:
        description: Workloads to time against a pull request's base, one a line. Without any, nothing is timed.
        type: string
      name:
        description: The name of the reports' artifact. Two calls in one run need different names.
        type: string
        default: speed

permissions:
  contents: read

jobs:
  speed:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    concurrency:
      group: tritium-${{ inputs.name || 'speed' }}-${{ github.ref }}
      cancel-in-progress: true

    # Inputs reach the shell only as these variables, so no input is ever parsed as a command.
    # tritium's own runs have no inputs, and get the values after `!inputs.tritium &&`.
    env:
      SOURCE: ${{ inputs.tritium || '.' }}
      CONSTRAINTS: ${{ !inputs.tritium && 'requirements/pinned.txt' || inputs.constraints }}
      COUNTERS_BASELINE: ${{ !inputs.tritium && 'perf/baselines/counters.json' || inputs.counters-baseline }}
      PREDICTED_BASELINE: ${{ !inputs.tritium && 'perf/baselines/predicted.json' || inputs.predicted-baseline }}
      WORKLOADS: ${{ !inputs.tritium && fromJSON('"short\nprefix"') || inputs.workloads }}
      MODEL: ${{ inputs.model }}
      PLUGINS: ${{ inputs.plugins }}
      TUNING_DIR: ${{ inputs.tuning-dir }}
      PREDICTED_FILTERS: ${{ inputs.predicted-filters }}

    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2 # a pull request's merge commit, and the base that is its first parent
          persist-credentials: false

      - name: Refuse a call that would check nothing
        if: ${{ !env.COUNTERS_BASELINE && !env.PREDICTED_BASELINE && !env.WORKLOADS }}
        run: |
          echo "error: give counters-baseline, predicted-baseline or workloads" >&2
          exit 2

      - uses: actions/setup-python@v5
        with:
          python-version: ${{ inputs.python-version || '3.11' }}
          cache: ${{ env.CONSTRAINTS && 'pip' || '' }}
          cache-dependency-path: ${{ env.CONSTRAINTS }}

      - name: Install
        id: install
        run: |
          mkdir -p results
          if [ -d "$SOURCE" ]; then
            pip install ${CONSTRAINTS:+"--constraint=$CONSTRAINTS"} "--editable=$SOURCE"
          else
            pip install ${CONSTRAINTS:+"--constraint=$CONSTRAINTS"} -- "$SOURCE"
          fi

      - name: Counters against the committed baseline
        if: ${{ env.COUNTERS_BASELINE }}
        run: |
          flags=(${MODEL:+"--model=$MODEL"})
          while read -r line; do flags+=(${line:+"--plugin=$line"}); done <<< "$PLUGINS"
          tritium bench counters "${flags[@]}" --output results/counters.json
          tritium compare --output results/counters.md --output results/counters.html \
            -- "$COUNTERS_BASELINE" results/counters.json

      - name: Predicted times on an H100 against the committed baseline
        if: ${{ !cancelled() && steps.install.outcome == 'success' && env.PREDICTED_BASELINE }}
        run: |
          flags=(${TUNING_DIR:+"--tuning-dir=$TUNING_DIR"})
          while read -r line; do flags+=(${line:+"--plugin=$line"}); done <<< "$PLUGINS"
          while read -r line; do flags+=(${line:+"--filter=$line"}); done <<< "$PREDICTED_FILTERS"
          tritium bench predicted "${flags[@]}" --output results/predicted.json
          tritium compare --output results/predicted.md --output results/predicted.html \
            -- "$PREDICTED_BASELINE" results/predicted.json

      - name: Timings against the base, in alternating rounds on this runner
        if: ${{ !cancelled() && steps.install.outcome == 'success' && env.WORKLOADS && github.event_name == 'pull_request' }}
        run: |
          flags=(${MODEL:+"--model=$MODEL"} ${TUNING_DIR:+"--tuning-dir=$TUNING_DIR"})
          while read -r line; do flags+=(${line:+"--plugin=$line"}); done <<< "$PLUGINS"
          while read -r line; do flags+=(${line:+"--workload=$line"}); done <<< "$WORKLOADS"
          tritium compare HEAD~1 HEAD --suite engine "${flags[@]}" \
            --output results/engine.md --output results/engine.html

      - name: Show the reports
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: find results -name '*.md' -exec cat {} + >> "$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: ${{ inputs.name || 'speed' }}
          path: results
