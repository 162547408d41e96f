# `make hooks` installs these. They run from .venv, so their versions are those of `make lint`.
exclude: ^tests/format/v\d[^/]*/ # stored runs must stay byte for byte as their releases wrote them
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: lint-imports
        name: import rules
        entry: .venv/bin/lint-imports
        language: system
        files: ^(cloudckpt/|pyproject\.toml$)
        pass_filenames: false
      - id: check-yaml
        name: YAML syntax
        entry: .venv/bin/check-yaml
        language: system
        types: [yaml]
      - id: check-merge-conflict
        name: merge conflict markers
        entry: .venv/bin/check-merge-conflict --assume-in-merge
        language: system
        types: [text]
      - id: check-added-large-files
        name: large files
        entry: .venv/bin/check-added-large-files
        language: system
