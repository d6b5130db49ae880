"""What an evaluation is asked to do, on the command line or under a sweep's `evaluate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from attention import require
from attention.plugins.policies import Policy, policies_of, with_controls
from lightning_modules.checkpoints.dtype import DType

POSITION = "position"
# By the number of needles in the haystack.
NEEDLES = {"needle": 1, "needle_multikey": 4}
QA_SETS = ("popqa", "triviaqa", "hotpotqa", "nq")
HARNESS_PREFIX = "harness:"
MAX_CONTEXT = 2**20
MAX_NEEDLES = 10_000


@dataclass(frozen=True)
class Evaluation:
    """The tasks and their settings.

    Args:
        tasks: position, needle, needle_multikey, a QA set (popqa, triviaqa, hotpotqa, nq or NAME=FILE), or
            any task of lm-evaluation-harness. harness:NAME picks the harness's where both have the name.
        limit: The most examples of a task: passages, needles at each length, or questions.
        context: The most tokens that a model reads at once. By default, position and needle go to four times
            the shortest training context, up to 4,096. The other tasks never go beyond that context.
        text: A file or folder of long documents, for position. By default the first run's held-out text.
        shots: Solved examples before each question. By default none, or what the harness's task says.
        include_path: Folders with YAML files of your own tasks for the harness.
        batch_tokens: About how many tokens a device takes at once. By default 2,048, or 32,768 on a GPU.
        dtype: The type of the weights. By default float32 on a CPU, and on a GPU the one trained in.
        metadata: Arguments for the harness's tasks that make their own examples, as JSON.
        confirm_run_unsafe_code: Allow the harness's tasks that run the code which a model writes.
        kv_cache: Cache policies: a list of them, or a mapping whose name and arguments may be lists. The full
            cache and a random eviction are added.
        hide_question: A policy acts on a haystack before it sees the question.
        model: Settings of the models that need no weights, such as window and shape.rope_factor.
    """

    tasks: Sequence[str]
    limit: int | None = None
    context: int | None = None
    text: str | None = None
    shots: int | None = None
    include_path: Sequence[str] = ()
    batch_tokens: int | None = None
    dtype: DType | None = None
    metadata: dict[str, Any] | None = None
    confirm_run_unsafe_code: bool = False
    kv_cache: Any = None
    hide_question: bool = False
    model: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        for name in ("tasks", "include_path"):
            given = getattr(self, name)
            names = [given] if isinstance(given, str) else given
            require(
                isinstance(names, list | tuple)
                and all(isinstance(one, str) and one.strip() for one in names),
                f"`{name}` is a list of names, not {given!r}.",
            )
            object.__setattr__(self, name, list(names))
        # The harness's own command separates tasks by commas, which a file's name may hold.
        split = (part.strip() for one in self.tasks for part in ([one] if "=" in one else one.split(",")))
        object.__setattr__(self, "tasks", list(dict.fromkeys(filter(None, split))))
        require(self.tasks, "`tasks` is empty. Name one, such as position.")
        for name, least in (("limit", 1), ("context", 2), ("shots", 0), ("batch_tokens", 1)):
            value = getattr(self, name)
            require(
                value is None or (type(value) is int and value >= least),
                f"`{name}` must be a whole number of at least {least}, not {value!r}.",
            )
        require((self.context or 0) <= MAX_CONTEXT, f"`context` can be {MAX_CONTEXT:,} at most.")
        require(self.dtype in (None, *get_args(DType)), f"`dtype` is one of {', '.join(get_args(DType))}.")
        require(isinstance(self.metadata, dict | None), f"`metadata` is a mapping, not {self.metadata!r}.")
        require(type(self.confirm_run_unsafe_code) is bool, "`confirm_run_unsafe_code` is true or false.")
        require(type(self.hide_question) is bool, "`hide_question` is true or false.")
        require(isinstance(self.model, dict | None), f"`model` is a mapping of settings, not {self.model!r}.")
        require(
            (self.limit or 0) <= MAX_NEEDLES or NEEDLES.keys().isdisjoint(self.tasks),
            f"For needles, `limit` is how many are made at each length, and can be {MAX_NEEDLES:,} at most.",
        )
        require(self.text is None or isinstance(self.text, str), f"`text` is a path, not {self.text!r}.")
        require(self.text is None or POSITION in self.tasks, "Only the task position reads `text`. Add it.")
        for folder in self.include_path:
            require(
                Path(folder).expanduser().is_dir(), f"`include_path` takes folders, and {folder} is none."
            )

    @property
    def policies(self) -> list[Policy | None]:
        """None is the full cache."""
        return with_controls(policies_of(self.kv_cache))

    @property
    def qa_sets(self) -> list[str]:
        return [task for task in self.tasks if task.lower() in QA_SETS or "=" in task]

    @property
    def harness_tasks(self) -> list[str]:
        own = (POSITION, *NEEDLES, *self.qa_sets)
        return [task.removeprefix(HARNESS_PREFIX) for task in self.tasks if task not in own]

    def long_context(self, trained: int) -> int:
        """How far the tasks on length go."""
        return self.context or min(4 * trained, 4096)

    def usual_context(self, trained: int) -> int:
        """How far the other tasks go."""
        return min(self.context or trained, trained)
