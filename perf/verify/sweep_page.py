"""Writes the results of a sweep as the page docs/architectures.md."""

import re
from collections import Counter, defaultdict

import transformers

from tritium.perf.verify.sweep import Features, Outcome, SweepResult

_ORDER: tuple[Outcome, ...] = ("DIFFERS", "native", "plugin", "fallback", "refused")

_PAGE = """\
# Model architectures

Every causal language model of transformers {version}: {summary}.

To see how one checkpoint runs, and why it lacks a feature, ask:

```sh
tritium models HuggingFaceTB/SmolLM2-135M-Instruct
```

A *native* architecture has a model file in tritium. A *fallback* one runs [through transformers' code](fallback.md).
A *refused* one does not run until it is [ported](port-a-model.md).

| Runs | Graphs | Tensor parallelism | Quantisation | Architectures |
| --- | --- | --- | --- | --- |
{running}

| Does not run | Why not | Architectures |
| --- | --- | --- |
{refused}
{published}
## Limits

Each model that runs passed `tritium verify --tiny`, on random weights. A checkpoint with other settings may fare
differently. [Supported models](supported-models.md#limits) says which families have run on published weights.

`tritium models --sweep --output FILE` writes this page. The published configs need
`pip install --no-deps aiconfigurator-core==0.12.0`.
"""

_PUBLISHED = """
## Published checkpoints

Of the {total} configs in NVIDIA's package `aiconfigurator-core` (Apache-2.0), {accepted} run. Each of those builds at
full size with its published quantisation, without weights.

| Runs | Why not | Checkpoints |
| --- | --- | --- |
{rows}
"""


def as_markdown(results: list[SweepResult]) -> str:
    """Return the page. Models that fare alike share a row."""
    architectures = [result for result in results if not result.is_published]
    published = [result for result in results if result.is_published]
    counts = Counter(result.outcome for result in architectures)

    published_section = ""
    if published:
        num_accepted = sum(not result.why for result in published)
        published_section = _PUBLISHED.format(total=len(published), accepted=num_accepted, rows=_rows(published))
    return _PAGE.format(
        version=transformers.__version__,
        summary=", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())),
        running=_rows([result for result in architectures if not result.why]),
        refused=_rows([result for result in architectures if result.why]),
        published=published_section,
    )


def _rows(results: list[SweepResult]) -> str:
    """Return a table's rows, by outcome and then with the longest first."""
    names: dict[tuple[Outcome, str], list[str]] = defaultdict(list)
    for result in results:
        shows_features = not result.why and not result.is_published
        cells = _feature_cells(result.features) if shows_features else _reason(result)
        names[result.outcome, cells].append(f"`{result.name}`")

    keys = sorted(names, key=lambda key: (_ORDER.index(key[0]), -len(names[key])))
    return "\n".join(f"| {outcome} | {cells} | {', '.join(names[outcome, cells])} |" for outcome, cells in keys)


def _feature_cells(features: Features) -> str:
    return " | ".join("yes" if has_feature else "no" for has_feature in features)


def _reason(result: SweepResult) -> str:
    """Return a result's reason for a cell. A refusal ends before what a library says, which differs by version."""
    reason = re.sub(r"( \(|: |\. ).*", "", result.why) if result.outcome == "refused" else result.why
    return reason.replace("|", "/")
