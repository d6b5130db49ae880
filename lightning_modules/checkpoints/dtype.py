"""The type in which a MODEL's weights are loaded or exported."""

from typing import Literal

import torch

DType = Literal["float32", "bfloat16", "float16", "stored"]
HELP = "The type of the weights. By default float32 on a CPU, and on a GPU the one that it was trained in."
PRECISIONS = {torch.float32: "32-true", torch.bfloat16: "bf16-true", torch.float16: "16-true"}
