"""What meets the terminal: flags, errors, progress and text. It imports nothing else of ours."""

from cli.errors import UserError, explain_errors, import_extra
from cli.flags import as_flag, build, check_url, defaults, flag, help_text, parse, parser, spell
from cli.progress import Progress

__all__ = [
    "Progress", "UserError", "as_flag", "build", "check_url", "defaults", "explain_errors", "flag",
    "help_text", "import_extra", "parse", "parser", "spell",
]  # fmt: skip
