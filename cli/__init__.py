"""What meets the terminal: flags, errors and text. It imports nothing else of ours."""

from cli.errors import UserError, explain_errors, import_extra
from cli.flags import build, check_url, defaults, flag, parse, parser, spell

__all__ = [
    "UserError", "build", "check_url", "defaults", "explain_errors", "flag", "import_extra",
    "parse", "parser", "spell",
]  # fmt: skip
