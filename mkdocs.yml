site_name: jaxcb
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - Start here: index.md
  - Declaring a callback: declaring.md
  - Batching and sharding: batching.md
  - Derivatives:
      - Choosing and checking a rule: derivatives.md
      - Exact rules: exact-rules.md
      - Linear maps: linear-maps.md
      - Black boxes: black-boxes.md
  - Ensembles: ensembles.md
  - A Fortran routine: fortran.md
  - An external program: programs.md
  - PyTorch: pytorch.md
  - Errors and checks: errors.md
  - GPUs: gpus.md
  - Machine code: native.md
  - Recipes: recipes.md
  - Sharp bits: sharp-bits.md
  - Moving to jaxcb: moving.md
  - Benchmarks: benchmarks.md
  - Architecture: architecture.md
  - Reference: reference.md
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false
            docstring_options:
              warn_unknown_params: false
            filters: ["!^_", "^__dlpack"]
            heading_level: 3
            members_order: source
            show_overloads: false
            show_root_heading: true
            show_source: false
