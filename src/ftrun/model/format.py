"""What training taught the model about its format, so that the export can carry it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainedFormat:
    """Every field is JSON as it stands: `TrainedFormat(**dataclasses.asdict(value))` gives the value back."""

    chat_template: str | None  # The template to export, if any.
    template_changed: bool  # It differs from the base's.
    stop_token_ids: list[int]  # The end-of-turn tokens that training teaches; they must stop generation.
    added_token_ids: list[int]  # Tokens that ftrun added to the tokenizer.
    special_token_ids: list[int]  # Special tokens that the format emits, such as role markers.
    tokenizer_changed: bool  # The vocabulary or special tokens differ from the base's files.
    vocab_size: int  # len(tokenizer)
