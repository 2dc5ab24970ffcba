site_name: jaxnet
theme: readthedocs
nav:
  - Quick start: index.md
  - Data: data.md
  - Files: files.md
  - Models: models.md
  - Transformers: transformers.md
  - Pretrained models: pretrained.md
  - Fine-tuning: fine-tuning.md
  - Training: training.md
  - A look inside: inspecting.md
  - Sweeps: sweeps.md
  - Checkpoints: checkpoints.md
  - Devices: devices.md
  - The command: command.md
  - Notebooks: notebooks.md
  - Coming from other frameworks: other-frameworks.md
  - Results: results.md
  - Speed: speed.md
  - Work on jaxnet: architecture.md
  - API reference: api.md
markdown_extensions:
  - tables
  - pymdownx.superfences:
      relaxed_headers: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            extensions: [docs/fence_examples.py]
exclude_docs: |
  *.py
  __pycache__/
