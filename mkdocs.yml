site_name: paramtree
site_description: Load, diff and inspect the parameter trees and checkpoints of JAX, Flax and Orbax.

nav:
  - Introduction: index.md
  - Loading: loading.md
  - Porting a model: porting.md
  - Verifying a port: verify.md
  - Rules: rules.md
  - Quantized weights and LoRA: folding.md
  - Drafting rules: drafts.md
  - Saving: saving.md
  - Diff: diff.md
  - Watching a run: training.md
  - Overview: overview.md
  - Summary: summary.md
  - FLOPs: flops.md
  - Formats: formats.md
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

hooks: [docs/api_hook.py]
exclude_docs: |
  *.py
  __pycache__/

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            extensions: [docs/api_hook.py]
            filters: ["!^_"]
            heading_level: 3
            inherited_members: [to_html]
            members_order: source
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
