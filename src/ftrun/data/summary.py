"""What there is to say about prepared data: figures, notes and warnings."""

import numpy as np

from ftrun.console import counted, some
from ftrun.data.chat.formatting import Format
from ftrun.data.chat.templates import FIXED_DATE
from ftrun.data.store import Examples, place
from ftrun.storage.data_stats import DataStats, Histogram

BINS = 12
ROW_WARNINGS = {
    "cut": "{rows} cut to {limit:,} tokens, with no end-of-turn token; the longest row has {longest:,}",
    "dropped": "{rows} dropped, with no response to learn within {limit:,} tokens",
    "skipped": "{rows} skipped as broken",
    "special_token_rows": "{rows} found with a special token's text in a message, which is trained as that token",
    "empty_prompt": "{rows} found with an empty prompt",
    "reasoning_lost": "{rows} trained without some reasoning, which the chat template leaves out",
    "words_lost": "{rows} trained without some of a reply's words, which the chat template leaves out or changes",
    "tools_lost": "{rows} trained without the list of tools, which the chat template leaves out",
}


def stats(format: Format, whole: Examples, train: Examples, held_out: Examples | None, limit: int) -> DataStats:
    counts = whole.record.counts
    top = int(train.lengths.max())
    edges = np.unique(np.linspace(0, top, BINS + 1).round().astype(int))
    return DataStats(
        schemas=whole.record.schemas,
        format=format.name if counts.get("templated") else "no template",
        rows=counts["rows"],
        examples=len(train),
        eval_examples=0 if held_out is None else len(held_out),
        tokens=int(train.lengths.sum(dtype=np.int64)),
        target_tokens=int(train.target_counts.sum(dtype=np.int64)),
        **{name: counts.get(name, 0) for name in ("cut", "dropped", "skipped", "special_token_rows")},
        longest=max(whole.record.longest, top),
        max_seq_len=limit,
        histogram=Histogram(edges=edges.tolist(), counts=np.histogram(train.lengths, edges)[0].tolist()),
    )


def notes(format: Format, examples: Examples, left_out: list[str], limit: int) -> list[str]:
    settings, counts = format.settings, examples.record.counts
    by_note: dict[str, list[str]] = {}
    for index, note in examples.record.notes:
        by_note.setdefault(note, []).append(examples.names[index])
    lines = [f"{'Each of ' if len(names) > 1 else ''}{some(names)} {note}." for note, names in by_note.items()]
    if left_out:
        lines.append(f"Not used, as they are not of the training split: {some(left_out)}.")
    if limit < settings.max_seq_len:
        lines.append(f"MAX_SEQ_LEN is capped at {limit:,}, the model's context.")
    if (settings.block_size or 0) > limit:
        lines.append(f"--block-size is capped at {limit:,}, by MAX_SEQ_LEN or the model's context.")
    if counts.get("templated"):
        if (counts.get("system_rows") or format.system) and format.refuses_system:
            lines.append("The chat template has no system role, so system prompts go in front of the user's text.")
        if "strftime_now" in format.template:
            lines.append(f"The chat template's date is fixed at {FIXED_DATE:%Y-%m-%d} in training, so runs can resume.")
    return lines


def row_warnings(examples: Examples, limit: int) -> list[str]:
    record, lines = examples.record, []
    for name, wording in ROW_WARNINGS.items():
        if count := record.counts.get(name):
            text = wording.format(rows=counted(count, "row"), limit=limit, longest=record.longest)
            cause = f": {record.first_problem.splitlines()[0]}" if name == "skipped" else "."
            lines.append(f"{text}. The first is {place(examples.names, record.firsts[name])}{cause}")
    return lines


def warnings(format: Format, examples: Examples, limit: int) -> list[str]:
    settings, counts = format.settings, examples.record.counts
    lines = row_warnings(examples, limit)
    if counts.get("templated") and format.is_fallback:
        lines.append(f"the model has no chat template, so it learns {format.name}, which is exported as its template.")
    if counts.get("templated") and format.lacks_stop:
        lines.append(
            f"the chat template ends a reply with no special token, so {format.tokenizer.eos_token} is added to each. "
            "If its markers should be tokens, name them in --add-tokens."
        )
    if counts.get("cue_differs"):
        lines.append(
            f"the chat template's generation prompt ends in {format.turns.cue_only!r}, which it does not write before "
            f"a reply with no reasoning ({counted(counts['cue_differs'], 'row')}). If the template has a switch such "
            "as enable_thinking, serve with the setting that matches what `ftrun data` shows."
        )
    if format.writes_tools_as_text(counts):
        lines.append("the chat template has no tool calls, so they are written as <tool_call> text, in the export too.")
    if counts.get("untemplated") and (format.system or settings.chat_template or settings.prompt_template):
        lines.append(
            f"no template or system prompt applies to {counted(counts['untemplated'], 'row')} of plain text or "
            "prompt/completion strings. To treat columns as a conversation, give --input-key and --output-key."
        )
    return lines
