"""The argument parser of the stages: argparse, with a short --help and rules between flags."""

from argparse import SUPPRESS, Action, ArgumentParser, BooleanOptionalAction, Namespace
from argparse import RawDescriptionHelpFormatter as Formatter
from collections.abc import Callable
from typing import Any, NoReturn

from nanoground.errors import UserError
from nanoground.redact import without_secrets


class Args(Namespace):
    """A command's flags. `vars` gives them alone, without these two."""

    __slots__ = ("parser", "typed")
    parser: "Parser"
    typed: set[str]  # the flags that the command gave, even if at their defaults


class Parser(ArgumentParser):
    """`--help` shows the script's docstring and what a person tunes, and `--help_all` every flag."""

    def __init__(self, description: str | None, usage: str = "[flags]"):
        super().__init__(description=description, usage=f"%(prog)s {usage}", formatter_class=_Help, add_help=False)
        self.rare: list[Action] = []
        self.rules: list[tuple[Callable[[Args], Any], str]] = []
        self.add_argument("-h", "--help", "--help_all", action=_ShowHelp, nargs=0, default=SUPPRESS, help=SUPPRESS)

    def group(self, title: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Two functions like `add_argument`. Only `--help_all` shows the flags of the second."""
        add = self.add_argument_group(title).add_argument
        return add, lambda *names, **options: self.rare.append(add(*names, **options))

    def refuse(self, broken: Callable[[Args], Any], message: str) -> None:
        """A rule for `check_flags`."""
        self.rules.append((broken, message))

    def error(self, message: str) -> NoReturn:
        super().error(" ".join(without_secrets(message.split(" "))))

    def parse_args(self, argv: Any = None) -> Args:  # type: ignore[override]
        args = super().parse_args(argv, Args())
        without_defaults = super().parse_args(argv, Namespace(**dict.fromkeys(vars(args))))
        args.parser, args.typed = self, {name for name, value in vars(without_defaults).items() if value is not None}
        return args


class _Help(Formatter):
    def __init__(self, prog: str):
        super().__init__(prog, max_help_position=36, width=140)

    def _get_help_string(self, action: Action) -> str:
        plain = action.default in (None, []) or action.default is False
        return f"{action.help}" + ("" if plain else " (default: %(default)s)")

    def _get_default_metavar_for_optional(self, action: Action) -> str:
        return action.dest.rpartition("_")[2].upper() if action.type in (None, str) else "N"


class _ShowHelp(Action):
    def __call__(self, parser: Any, _: Any, __: Any, option: str | None = None) -> None:
        if option != "--help_all" and parser.rare:
            parser.epilog = f"--help_all shows {len(parser.rare)} more flags."
            for action in parser.rare:
                action.help = SUPPRESS
        parser.print_help()
        parser.exit()


def check_flags(args: Args) -> None:
    """Refuse flags that contradict each other."""
    for broken, message in args.parser.rules:
        if broken(args):
            raise UserError(message)


def as_words(args: Args, names: Any) -> list[str]:
    """The words that give those of these flags that are not at their defaults, with any secret masked."""
    words = []
    for action in args.parser._actions:
        if action.dest not in names or (value := vars(args)[action.dest]) == action.default:
            continue
        flag = action.option_strings[0]
        if action.nargs == 0:
            words.append(action.option_strings[isinstance(action, BooleanOptionalAction) and not value])
        elif action.nargs in ("+", "*"):
            words += [flag, *map(str, value)]
        else:
            words.append(f"{flag}={value}")
    return without_secrets(words)
