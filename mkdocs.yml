site_name: paramtree
site_description: Load, diff and inspect the parameter trees and checkpoints of JAX, Flax and Orbax.

nav:
  - Introduction: index.md
  - Guides:
      - loading.md
      - fine_tuning.md
      - rules.md
      - porting.md
      - verify.md
      - saving.md
      - diff.md
      - training.md
      - overview.md
      - summary.md
      - migrating.md
  - Reference:
      - api.md
      - cli.md
      - formats.md
      - remote.md
      - merging.md
      - rule_reference.md
      - drafts.md
      - verify_reference.md
      - writing.md
      - reports.md
      - flops.md
  - benchmarks.md
  - architecture.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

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
