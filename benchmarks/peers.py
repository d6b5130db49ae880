"""attnlab beside litgpt and transformers. Run it on an idle machine.

    python -m benchmarks.peers [KEY ...] [--popqa FILE]

`peers.json` maps each key to its median. `peers_details.json` has the spreads and each side's settings.
"""

import argparse
import json
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from benchmarks import decoding, harness, prepare, questions, recurrence, training
from benchmarks.turns import Machine, Ratio
from benchmarks.twins import installed
from datamodules import DataError
from lightning_modules.experiment.run_folder import summarize
from lightning_modules.experiment.runs import quieten_lightning
from lightning_modules.hardware.devices import best_device, fastest_precision
from lightning_modules.hardware.matmul import ONEDNN, matmul_library


@dataclass(frozen=True)
class Row:
    measure: Callable[[Machine], Ratio]
    peer: str | None = None
    at_least: float = 0.0
    at_most: float = float("inf")
    skip_reason: str | None = None


def rows(popqa: str | None) -> dict[str, Row]:
    memory = decoding.decode_memory_vs_mha
    onednn = matmul_library(torch.device(best_device())) == ONEDNN
    words = Path(os.environ.get("ATTNLAB_DATA", "."), "corpus/wikitext2_raw_test.txt")
    return {
        "train_vs_litgpt": Row(training.train_vs_litgpt, "litgpt", at_least=1.35 if onednn else 1.15),
        "train_vs_default_library": Row(
            training.train_vs_default_library,
            at_least=1,
            skip_reason=None if onednn else "attnlab keeps torch's default library here",
        ),
        "train_bf16_vs_litgpt": Row(
            training.train_bf16_vs_litgpt,
            "litgpt",
            at_least=1.15,
            skip_reason=None if fastest_precision("auto") == "bf16-mixed" else "this machine has no bf16",
        ),
        "train_compiled_vs_litgpt": Row(partial(training.train_vs_litgpt, compiled=True), "litgpt"),
        "train_memory_vs_litgpt": Row(training.train_memory_vs_litgpt, "litgpt", at_most=0.40),
        "fit_vs_bare_loop": Row(training.fit_vs_bare_loop, at_least=0.95),
        "packed_vs_causal": Row(training.packed_vs_causal, at_least=1 / 1.1),
        "forgetting_vs_mha": Row(partial(training.train_vs, attention="forgetting"), at_least=0.6),
        "forgetting_memory_vs_mha": Row(
            partial(training.train_memory_vs_mha, attention="forgetting"), at_most=1.5
        ),
        "sparse_memory_growth": Row(partial(training.train_memory_growth, attention="dsa"), at_most=5),
        "deltaproduct_vs_gated_deltanet": Row(
            partial(training.train_vs, attention="deltaproduct", other="gated_deltanet"), at_least=0.45
        ),
        "scan_memory_vs_mha": Row(partial(training.train_memory_vs_mha, attention="mesanet"), at_most=2),
        "delta_rule_vs_transformers": Row(recurrence.delta_rule_vs_transformers, "transformers", 1.3),
        "mla_decode_vs_litgpt": Row(decoding.mla_decode_vs_litgpt, "litgpt", at_least=3.3),
        "mla_decode_vs_transformers": Row(decoding.mla_decode_vs_transformers, "transformers", at_least=10),
        "decode_vs_bandwidth": Row(decoding.decode_vs_bandwidth, at_least=0.6),
        "smollm_decode_vs_transformers": Row(decoding.smollm_decode_vs_transformers, "transformers", 1.5),
        "evicted_decode_vs_full": Row(decoding.evicted_decode_vs_full, at_least=3),
        "sparse_decode_vs_dense": Row(decoding.sparse_decode_vs_dense, at_least=2),
        "moba_decode_vs_dense": Row(partial(decoding.sparse_decode_vs_dense, attention="moba"), at_least=3),
        "mla_cache_vs_litgpt": Row(decoding.mla_cache_vs_litgpt, "litgpt", at_most=0.13),
        "eg_mla_decode_memory_vs_mha": Row(
            partial(memory, attention={"name": "eg_mla", "kv_rank": 128}), at_most=0.22
        ),
        "lrkv_decode_memory_vs_mha": Row(
            partial(memory, attention={"name": "lrkv", "rank": 24}), at_most=0.52
        ),
        "qa_vs_transformers": Row(partial(questions.qa_vs_transformers, source=popqa), "transformers", 1.5),
        "knockout_vs_transformers": Row(
            partial(questions.knockout_vs_transformers, source=popqa), "transformers", 1.3
        ),
        "harness_vs_hf": Row(partial(harness.harness_vs_hf, source=popqa), "lm_eval", 1.3),
        "prepare_vs_tokenizers": Row(
            partial(prepare.prepare_vs_tokenizers, words=words if words.exists() else None), at_least=3
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("keys", nargs="*", metavar="KEY", help="By default all.")
    parser.add_argument(
        "--popqa", help="A file of PopQA. By default the one in $ATTNLAB_DATA, else the hub's."
    )
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    options = parser.parse_args()
    local = Path(os.environ.get("ATTNLAB_DATA", "."), "qa/popqa_sample.tsv")
    table = rows(options.popqa or (str(local) if local.exists() else None))
    if unknown := set(options.keys) - set(table):
        parser.error(f"unknown key {unknown.pop()}. Choose from: {', '.join(table)}")
    os.environ["WANDB_MODE"] = "offline"
    quieten_lightning()
    on_gpu = torch.cuda.is_available()
    machine = Machine(
        torch.device("cuda" if on_gpu else "cpu"), torch.bfloat16 if on_gpu else torch.float32, options.turns
    )
    for key in options.keys or table:
        row = table[key]
        missing = row.peer and not installed(row.peer)
        if reason := f"{row.peer} is not installed" if missing else row.skip_reason:
            print(f"{key}: skipped, since {reason}")
            continue
        try:
            ratio = row.measure(machine)
        except DataError as error:
            print(f"{key}: skipped. {error} Pass --popqa FILE.")
            continue
        verdict = "" if row.at_least <= ratio.median <= row.at_most else ", TARGET MISSED"
        print(
            f"{key}: {ratio.median:.3f} ({min(ratio.values):.3f} to {max(ratio.values):.3f}){verdict}. "
            f"{ratio.note}",
            flush=True,
        )
        _save(key, ratio, machine, options.out)


def _save(key: str, ratio: Ratio, machine: Machine, folder: Path) -> None:
    """The other keys stay, if they were measured with the same device, type, threads and versions."""
    facts = {"threads": torch.get_num_threads(), "dtype": str(machine.dtype), "processor": platform.machine()}
    cpu = torch.cpu.get_capabilities().get("cpu_name")
    facts["cpu"] = f"{cpu}, {torch.backends.cpu.get_cpu_capability()}"
    details = summarize(facts, machine.device)
    command, path = details.pop("command"), folder / "peers_details.json"
    earlier = json.loads(path.read_text()) if path.exists() else {}
    found = earlier.pop("rows", {})
    if earlier != details:
        found = {}
    found[key] = {"median": ratio.median, "ratios": ratio.values, "note": ratio.note, "command": command}
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(details | {"rows": found}, indent=2) + "\n")
    medians = {key: row["median"] for key, row in found.items()}
    (folder / "peers.json").write_text(json.dumps(medians, indent=2) + "\n")


if __name__ == "__main__":
    main()
