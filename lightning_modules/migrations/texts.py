"""Format 1 kept no sketch of the training text. Where that text is still at hand, one is made from it."""

from contextlib import suppress
from pathlib import Path

from datamodules import DataError
from datamodules.io.files import find_files
from lightning_modules.models import StoredModel
from lightning_modules.records.history import History
from lightning_modules.settings.plain import as_list
from lightning_modules.settings.run_text import stored_corpus

# More would keep an evaluation waiting, if the tokens are no longer in the cache.
MOST_BYTES = 256_000_000


def whole_history(model: StoredModel) -> History:
    history, data = model.history, model.config.get("data", {})
    if history.held_out is None or history.held_out.text or (corpus := stored_corpus(model)) is None:
        return history
    with suppress(DataError):
        named = [find_files(name, "") for name in (*as_list(data["source"]), *as_list(data["validation"]))]
        if all(named) and sum(Path(path).stat().st_size for paths in named for path in paths) <= MOST_BYTES:
            corpus.setup("fit")
            return history.with_training_on(corpus) if history.held_out.is_that_of(corpus) else history
    return history
