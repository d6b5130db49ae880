"""What the fork server of `processes.py` imports, so that its children need not."""

from cli.process import import_quickly

import_quickly("cli.training", "cli.sweep", "pandas", "tests.figures", "torch._inductor.compile_fx")
