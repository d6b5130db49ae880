"""How the time and memory of preparing a corpus grow with its size, as one file and as many.

    python benchmarks/prepare.py [--megabytes 20 200] [--words FILE]

Each case runs in a fresh process with an empty cache, and trains the default tokenizer.
"""

import argparse
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

FILE_BYTES = 20_000


def write_corpus(folder: Path, words: list[str], size: int, one_file: bool) -> None:
    """Lines of random phrases. Repeating a text would not do, as copies of held-out lines are skipped."""
    generator = random.Random(0)
    phrases = [" ".join(words[start : start + 4]) for start in range(len(words))]
    folder.mkdir()
    for number in range(size // FILE_BYTES):
        text = b""
        while len(text) < FILE_BYTES:
            text += (" ".join(generator.choices(phrases, k=generator.randint(3, 12))) + "\n").encode()
        with (folder / f"{0 if one_file else number:06}.txt").open("ab") as file:
            file.write(text)


def peak_megabytes() -> float:
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    )


def measure(folder: Path) -> dict[str, float]:
    from datamodules import Corpus

    corpus = Corpus(source=str(folder / "text"), cache_dir=str(folder / "cache"))
    imports, wall, processor = peak_megabytes(), time.perf_counter(), time.process_time()
    corpus.prepare_data()
    return {
        "wall_seconds": round(time.perf_counter() - wall, 1),
        "cpu_seconds": round(time.process_time() - processor, 1),
        "megabytes_above_imports": round(peak_megabytes() - imports),
        "train_tokens": int(corpus.summary()["train_tokens"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--words", type=Path, help="a text to draw phrases from (default: Python's manual)")
    arguments = parser.parse_args()
    words = (arguments.words.read_text("utf-8") if arguments.words else " ".join(topics.values())).split()

    for one_file in (True, False):
        for megabytes in arguments.megabytes:
            fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            with tempfile.TemporaryDirectory() as folder, fresh:
                write_corpus(Path(folder, "text"), words, megabytes * 10**6, one_file)
                result = fresh.submit(measure, Path(folder)).result()
            case = {"files": "one" if one_file else "many", "megabytes": megabytes}
            print(json.dumps(case | result), flush=True)


if __name__ == "__main__":
    main()
