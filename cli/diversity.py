"""`diversity`."""

from cli.parsing import CommandParser
from cli.printing import print_caveats, print_files, print_table
from lightning_modules.experiment.run_folder import RunFolder
from studies.diversity import measure_models

FILES = ("diversity.csv", "effective_rank_weights.png", "effective_rank_activations.png", "similarity.png")


def diversity_command(arguments: list[str]) -> None:
    parser = CommandParser(
        "diversity", "The effective rank of each layer's heads, from weights and from activations."
    )
    add = parser.add_argument
    add("models", metavar="MODEL", nargs="+", help="Models, or the folder of a sweep.")
    add("--run_dir", help="Folder of the results.")
    add("--text", help="A file or folder to read. By default the first run's validation text.")
    add("--tokens", type=int, default=4096, help="How much of it. By default 4096.")
    parser.add_device()
    parser.add_plugin_switches()
    options = parser.parse(arguments)
    folder = RunFolder.at(options.run_dir, "diversity").path
    summary = measure_models(
        options.models, folder, options.text, options.tokens, options.device, options.skip_check
    )
    means = summary["models"]
    print_table(
        list(means[0]), ([f"{v:.2f}" if isinstance(v, float) else v for v in row.values()] for row in means)
    )
    print(f"\nMeans over the layers, on {summary['text']}.")
    for name, caveats in summary["caveats"].items():
        print_caveats(caveats, name)
    print_files(folder, FILES)
