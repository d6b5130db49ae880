# The hooks use the tools in .venv, so they agree with `make lint`. Run `make install` first.
repos:
  - repo: local
    hooks:
      - {id: ruff, name: ruff, entry: .venv/bin/ruff check --fix, language: system, types: [python]}
      - {id: format, name: format, entry: .venv/bin/ruff format, language: system, types: [python]}
      - {id: mypy, name: mypy, entry: .venv/bin/mypy, language: system, types: [python], pass_filenames: false}
      - {id: imports, name: imports, entry: .venv/bin/lint-imports, language: system, types: [python], pass_filenames: false}
