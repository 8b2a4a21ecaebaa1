"""Words the module paths and the errors that a summary's notes mention."""


def module_label(path: str) -> str:
    """A module's path in quotes, or "the top level" for the root."""
    return f"'{path}'" if path else "the top level"


def first_sentence(error: BaseException) -> str:
    """The start of an error's message, short enough for a note."""
    sentence = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".:")
    return f"{sentence[:200] or type(error).__name__}."
