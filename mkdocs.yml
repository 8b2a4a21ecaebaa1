site_name: paramtree
site_description: Load, diff and inspect the parameter trees and checkpoints of JAX, Flax and Orbax.

nav:
  - Introduction: index.md
  - Loading: loading.md
  - Fine-tuning and resuming: fine_tuning.md
  - Porting a model: porting.md
  - Verifying a port: verify.md
  - Rules: rules.md
  - Quantized weights and LoRA: folding.md
  - Drafting rules: drafts.md
  - Solving rules: solving.md
  - Saving: saving.md
  - Exporting: exporting.md
  - Diff: diff.md
  - Watching a run: training.md
  - Overview: overview.md
  - Summary: summary.md
  - FLOPs: flops.md
  - How reports are computed: reports.md
  - How ports are verified: verify_reference.md
  - How weights load and resume: merging.md
  - How rules apply: rule_reference.md
  - Formats: formats.md
  - How checkpoints are written: writing.md
  - Remote paths: remote.md
  - Command line: cli.md
  - API reference: api.md
  - Benchmarks: benchmarks.md
  - From big_vision and clu: migrating.md
  - Architecture: architecture.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

exclude_docs: |
  *.py
  __pycache__/
