"""What the fork server of `processes.py` imports, so that its children need not."""

from importlib import import_module

from cli.process import making_lasting_objects

with making_lasting_objects():
    for module in ("cli.training", "cli.sweep", "pandas", "tests.figures", "torch._inductor.compile_fx"):
        import_module(module)
