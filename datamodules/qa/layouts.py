"""Rows in any of the layouts that QA sets come in, to examples."""

import ast
import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from datamodules.errors import DataError
from datamodules.qa.example import Example
from datamodules.qa.scoring import trivia_form

# Column names as `plain_key` gives them. Of several that a row has, the first counts.
QUESTION = ("question", "query")
IDS = ("id", "questionid", "qid")
ANSWERS = ("answer", "answers", "possibleanswers", "goldenanswers", "goldanswers", "aliases")
METADATA = {
    "subject": ("subj", "subject"),
    "relation": ("prop", "relation"),
    "type": ("type",),
    "level": ("level",),
}
POPULARITY = ("spop", "pop", "popularity")
HUB_UNLABELLED = "<unk>"
MAX_CELL_CHARACTERS = 2**22

_ITEM = re.compile(r"""\s*("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[-+]?\d[\d.]*)\s*,?""", re.DOTALL)
_FINISHED_PROMPT = re.compile(r"(?:Question|Q):\s*(.*?)\s*(?:Answer|A):", re.DOTALL)


def plain_key(name: object) -> str:
    """`Question ID`, `question_id` and `QuestionId` are one column."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def looks_like_list(text: str) -> bool:
    return bool(re.match(r"""\s*\[\s*(["']|[-+\d.,\s]*\]\s*$)""", text))


def to_examples(records: Iterable[tuple[str, Any]], origin: str) -> list[Example]:
    """Refuses a row that cannot be read, and a file in which only some rows have answers."""
    examples: list[Example] = []
    first_unlabelled = None
    for place, record in records:
        if isinstance(record, Mapping) and all(value in (None, "") for value in record.values()):
            continue
        try:
            examples.append(_example(record, len(examples)))
        except ValueError as error:
            raise DataError(f"{place}: {error}. Repair or remove that row.") from None
        if not examples[-1].answers:
            first_unlabelled = first_unlabelled or place
    if not examples:
        raise DataError(f"{origin} holds no questions.")
    if first_unlabelled and any(example.answers for example in examples):
        raise DataError(
            f"{first_unlabelled} has no answer, but other rows do. Fill it in or remove that row."
        )
    return examples


def _example(record: Any, number: int) -> Example:
    if not isinstance(record, Mapping):
        raise ValueError('a row must be an object, such as {"question": "...", "answer": "..."}')
    row = _keyed(record)
    if isinstance(row.get("metadata"), Mapping):
        row = _keyed(row["metadata"]) | row
    question, context, prompt = _first(row, QUESTION), _paragraphs(row.get("context")), None
    if context and not row.keys() & set(QUESTION) and isinstance(row["context"], str):
        # llm-foundry's `context` is the finished prompt.
        inner = _FINISHED_PROMPT.fullmatch(context)
        question, context, prompt = inner[1] if inner else context, None, context
    if not question:
        raise ValueError("there is no question")
    answers = [gold for key in ANSWERS if key in row for gold in _golds(row[key])]
    identifier = _first(row, IDS) or str(number)
    return Example(identifier, question, tuple(dict.fromkeys(answers)), context, _metadata(row), prompt)


def _keyed(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {plain_key(key): value for key, value in reversed(list(record.items()))}


def _first(row: Mapping[str, Any], keys: Iterable[str]) -> str:
    return next((text for key in keys if (text := _text(row.get(key)))), "")


def _text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, Mapping | list | tuple | bytes):
        raise ValueError(f"a {type(value).__name__} stands where text is expected")
    # A column of years with a gap becomes floats in pandas.
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    if re.search("[\ud800-\udfff]", text):
        raise ValueError("it holds half of a surrogate pair")
    return text


def _golds(value: Any) -> list[str]:
    value = _unpacked(value)
    if not isinstance(value, Mapping):
        return _texts(value)
    fields = _keyed(value)
    if not fields.keys() & {"value", "aliases", "text"}:
        raise ValueError("an answer that is an object needs `value` or `aliases`")
    golds = [text for key in ("value", "text", "aliases", "humananswers") for text in _texts(fields.get(key))]
    # TriviaQA's scorer goes by the normalised aliases, which are not all derived from the listed ones.
    derived = set(map(trivia_form, golds))
    golds += [alias for alias in _texts(fields.get("normalizedaliases")) if alias not in derived]
    return [gold for gold in golds if gold != HUB_UNLABELLED]


def _texts(value: Any) -> list[str]:
    return [text for item in (value if isinstance(value, list | tuple) else [value]) if (text := _text(item))]


def _unpacked(value: Any) -> Any:
    """A list or an object that a cell spells out in JSON's, Python's or NumPy's way. Nothing is run."""
    if not isinstance(value, str):
        return value
    nested = re.match(r"""\s*(\{\s*["']|\[\s*\[\s*["'])""", value)
    if not nested and not looks_like_list(value):
        return value
    if len(value) > MAX_CELL_CHARACTERS:
        raise ValueError(f"a cell has over {MAX_CELL_CHARACTERS:,} characters")
    if nested:
        return _literal(value.strip())
    # Item by item, since Python would join NumPy's `['a' 'b']` into one string.
    text, at, items = value.strip(), 1, []
    while item := _ITEM.match(text, at):
        items.append(_literal(item[1]) if item[1][0] in "\"'" else item[1])
        at = item.end()
    if text[at:].strip() != "]":
        raise ValueError(f"the list {value[:40]!r} is not complete")
    return items


def _literal(text: str) -> Any:
    try:
        return json.loads(text, parse_float=str, parse_int=str, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"{text[:40]!r} is neither JSON nor a Python literal") from None


def _paragraphs(value: Any) -> str | None:
    value = _unpacked(value)
    if isinstance(value, Mapping):
        fields = _keyed(value)
        titles, bodies = fields.get("title"), fields.get("sentences", fields.get("content"))
        if not (isinstance(titles, list) and isinstance(bodies, list) and len(titles) == len(bodies)):
            raise ValueError("a context that is an object needs the lists `title` and `sentences`")
        value = list(zip(titles, bodies, strict=True))
    return "\n".join(map(_paragraph, value if isinstance(value, list) else [value])) or None


def _paragraph(value: Any) -> str:
    if isinstance(value, list | tuple) and len(value) == 2:
        return f"{_text(value[0])}: {' '.join(_texts(value[1]))}"
    return _text(value)


def _metadata(row: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {name: _first(row, keys) for name, keys in METADATA.items()}
    # Self-RAG keeps only the subject's page, as in "Henry Feilden (Conservative politician)".
    found["subject"] = found["subject"] or re.sub(r" \([^()]*\)$", "", _first(row, ["swikititle"]))
    found["exact_question"] = tuple(_texts(_unpacked(row.get("exactquestion"))))
    found = {name: value for name, value in found.items() if value}
    if (popularity := _first(row, POPULARITY)).casefold() not in ("", "na", "n/a", "nan", "none"):
        # 1.234 and 1,234 could each be a thousand times the other.
        if not re.fullmatch(r"\d{1,15}(\.0)?|\d(\.\d+)?[eE]\+?\d\d?", popularity):
            raise ValueError(f"the popularity {popularity[:20]!r} is not a whole number without separators")
        found["popularity"] = round(float(popularity))
    return found
