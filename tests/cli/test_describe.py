import io
import json
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from attention import available
from cli.main import COMMANDS, main
from lightning_modules.settings.config_files import packaged_configs
from tests.processes import SERVER


def described(lightning, *flags):
    return json.loads(lightning("describe", *flags, "--json").out)


def test_describe_gives_the_papers_cache_sizes(lightning):
    def cache(config, *flags):
        return described(lightning, f"--config=scale/{config}", *flags)["cache_values_per_token"]

    assert cache("eg_mla_base", "--model.attention=mha") == 18_432
    assert cache("eg_mla_base") == 3_840
    assert cache("eg_mla_base", "--model.attention.kv_rank=64") == 1_536
    assert round(cache("lrkv_128m") / cache("lrkv_128m", "--model.attention=mha"), 3) == 0.526


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in packaged_configs() if name.startswith(("attention", "data"))]
)
def test_packaged_parts_combine_with_the_quickstart(lightning, name):
    found = described(lightning, "--config=quickstart", f"--config={name}", "--data.vocab_size=2048")
    expected = name.removeprefix("attention/").removesuffix("_paper") if "attention" in name else "mha"
    assert found["attention"] == {"hybrid": "3xgated_deltanet+gqa"}.get(expected, expected)


@pytest.mark.parametrize(("size", "share"), [("1.2b", 0.482), ("2.5b", 0.485)])
def test_the_larger_lrkv_configs_have_the_papers_share(lightning, size, share):
    ours, full = (
        described(lightning, f"--config=scale/lrkv_{size}", *flags)["cache_values_per_token"]
        for flags in ([], ["--model.attention=mha"])
    )
    assert ours / full == pytest.approx(share, abs=5e-4)


def describe_the_largest_model():
    with redirect_stdout(io.StringIO()) as output:
        main(["describe", "--config=scale/lrkv_6.3b", "--json"])
    # The kernel's high-water mark of this process alone: `getrusage` would inherit pytest's.
    kilobytes = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return json.loads(output.getvalue()), 1024 * int(kilobytes)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_largest_model_is_described_in_little_memory():
    with SERVER.Pool(1) as process:
        description, peak_bytes = process.apply(describe_the_largest_model)
    assert round(description["params_total"] / 1e9, 1) == 6.3
    assert peak_bytes < 2e9


def test_list_shows_attentions_kernels_and_configs(lightning):
    first_words = {line.split()[0] for line in lightning("list").out.splitlines() if line.strip()}
    assert {*available(), "xformers", "sdpa", "eager", *packaged_configs()} <= first_words


def test_help_lists_the_commands_without_importing_torch():
    script = "import sys, cli.main; cli.main.main(['--help']); assert 'torch' not in sys.modules"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert all(f"\n  {command} " in output for command in COMMANDS)


def test_an_unknown_command_exits_2(lightning):
    assert "Did you mean fit?" in lightning("fitt", status=2).err


def test_a_reader_that_leaves_early_gets_no_traceback():
    script = (
        "import cli.main as m; m._run = lambda *_: print('x' * 10**6); raise SystemExit(m.main(['list']))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as run:
        run.stdout.close()
        assert (run.stderr.read(), run.wait()) == (b"", 141)


def test_any_other_broken_pipe_is_shown():
    script = "import cli.main as m\ndef run(*_): raise BrokenPipeError\nm._run = run; m.main(['list'])"
    assert b"BrokenPipeError" in subprocess.run([sys.executable, "-c", script], capture_output=True).stderr
