"""`generate`."""

import sys
from dataclasses import replace

import torch

from attention import require
from cli import kv_cache
from cli.parsing import CommandParser
from cli.printing import print_caveats
from decoder import compile_decoding
from decoder.check.gate import COMPILED_DECODING, DECODING, ONE_PASS
from decoder.check.policies import require_policies
from decoder.generation.decoding import Sampling
from lightning_modules.inference.completion import encode_prompt, stream
from lightning_modules.models import open_model


def generate_command(arguments: list[str]) -> None:
    parser = CommandParser("generate", "Continue a prompt. Only the continuation goes to stdout.")
    add = parser.add_argument
    add("model", metavar="MODEL", help="A run folder, a checkpoint, or a Hugging Face id or folder.")
    add(
        "--prompt", default="", help="The text to continue; - reads it from stdin. By default a new document."
    )
    add("--max_new_tokens", type=int, default=64, help="By default 64.")
    add(
        "--chat", action="store_true", help="Put the prompt in the model's chat template, as the user's turn."
    )
    add("--thinking", action="store_true", help="With --chat, let a reasoning model think first.")
    add("--stop", action="append", default=[], help=r"End before this text; \n is a newline. May repeat.")
    add(
        "--temperature",
        type=float,
        help="Sample at this temperature. By default 1 with a top flag, else greedy.",
    )
    add("--top_k", type=int, help="Sample from this many of the likeliest tokens.")
    add("--top_p", type=float, help="Sample from the likeliest tokens that add up to this probability.")
    add("--seed", type=int, default=0, help="Of the sampling. By default 0.")
    add("--kernel", default="auto", help="As --model.kernel of `fit`.")
    add(
        "--compile",
        action="store_true",
        help="Compile the decoding step: slow to start, and faster for each token.",
    )
    parser.add_device()
    parser.add_dtype()
    parser.add_plugin_switches()
    kv_cache.add_help(parser)
    given, arguments = kv_cache.take(arguments)
    changes, arguments = kv_cache.take(arguments, "--model")
    options = parser.parse(arguments)
    policy = kv_cache.one_policy(given)
    require(
        not (policy and options.compile), "A step under --kv_cache cannot be compiled. Drop one of the flags."
    )
    require(options.chat or not options.thinking, "--thinking is a switch of the chat template. Add --chat.")
    narrowed = options.top_k is not None or options.top_p is not None
    temperature = float(narrowed) if options.temperature is None else options.temperature
    sampling = Sampling(
        temperature, options.top_k, 1.0 if options.top_p is None else options.top_p, options.seed
    )

    model = open_model(options.model).changed({key: value for key, (value,) in changes.items()})
    text = sys.stdin.read() if options.prompt == "-" else options.prompt
    prompt = encode_prompt(model.tokenizer, text, options.chat, options.thinking)
    length, limit = len(prompt) + options.max_new_tokens, model.architecture.shape.learned_positions
    require(
        not limit or length <= limit + 1,
        f"The model has learned {limit} positions, and the prompt and `max_new_tokens` take {length}.",
    )
    if length > model.context:
        print(
            f"Warning: up to {length:,} tokens, but the model was trained on {model.context:,}.",
            file=sys.stderr,
        )
    checks = ONE_PASS + (COMPILED_DECODING if options.compile else DECODING)
    print_caveats(
        replace(model, context=max(model.context, length)).check(checks, options.skip_check), file=sys.stderr
    )
    require_policies(model.architecture, [policy] if policy else [], options.skip_check)
    decoder = model.load(options.device, options.kernel, options.dtype)
    decoder.cache_policy = policy
    if options.compile:
        compile_decoding(decoder)
    stop = [string.replace("\\n", "\n") for string in options.stop]
    with torch.inference_mode():
        for piece in stream(decoder, model.tokenizer, prompt, options.max_new_tokens, sampling, stop):
            print(piece, end="", flush=True)
    print()
