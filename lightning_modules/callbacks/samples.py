"""Shows what the model writes."""

from collections.abc import Sequence
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from datamodules.progress import say
from decoder.generation.decoding import Sampling
from lightning_modules.decoder_module import DecoderModule
from lightning_modules.inference.completion import complete
from lightning_modules.loggers import log_table

TABLE = "samples"
SAMPLING = Sampling(temperature=0.8, top_k=50)


class Samples(Callback):
    """Continues a few prompts after each validation. A failure is reported, and the run goes on.

    Args:
        prompts: An empty one starts a new document.
        tokens: The most tokens in a sample.

    Attributes:
        latest: Each prompt with its continuation, on the first rank.
    """

    def __init__(self, prompts: Sequence[str] = ("",), tokens: int = 48) -> None:
        self.prompts, self.tokens = prompts, tokens
        self.latest: list[dict[str, str]] = []

    def state_dict(self) -> dict[str, Any]:
        return {"latest": self.latest}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.latest = state_dict["latest"]

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.prompts:
            self.latest = []
            return
        module = cast(DecoderModule, pl_module)
        with module.generating() as decoder:
            if not trainer.is_global_zero:
                return
            try:
                completions = complete(decoder, module.data.tokenizer, self.prompts, self.tokens, SAMPLING)
            except Exception as error:  # Decoding uses kernels and plugin code that training never runs.
                self.latest = []
                cause = f"{type(error).__name__}: {error}"
                say(f"No samples at step {trainer.global_step}, as generation raised {cause}")
                return
        self.latest = [
            {"prompt": prompt, "text": completion.text}
            for prompt, completion in zip(self.prompts, completions, strict=True)
        ]
        log_table(trainer, TABLE, [{"step": trainer.global_step, **sample} for sample in self.latest])
