"""The data's statistics. They lie below both `data`, which counts them, and `records`, which stores them."""

from ftrun.storage.record import Record


class Histogram(Record):
    edges: list[int]
    counts: list[int]


class DataStats(Record):
    schemas: dict[str, int]  # rows of each
    format: str
    rows: int
    examples: int
    eval_examples: int
    tokens: int
    target_tokens: int
    cut: int
    dropped: int
    skipped: int
    special_token_rows: int
    longest: int  # in tokens, before any cut
    max_seq_len: int
    histogram: Histogram  # of the training examples' lengths
