"""The argument parser of the stages: argparse, with a short --help and rules between flags.

A default in a script counts exactly as if it had been typed. It is converted and checked like a typed value, it
satisfies a required flag, and no other code asks whether a value was typed. Only `--resume` tells the two apart.
"""

from argparse import (
    SUPPRESS,
    Action,
    ArgumentError,
    ArgumentParser,
    BooleanOptionalAction,
    Namespace,
    RawDescriptionHelpFormatter,
)
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from nanoground.errors import UserError
from nanoground.redact import without_secrets

AddFlag = Callable[..., Any]  # takes the arguments of `add_argument`


class Args(Namespace):
    """The parsed flags of a command. `vars(args)` holds the flags alone, without `parser` and `typed`."""

    __slots__ = ("parser", "typed")
    parser: "Parser"
    typed: set[str]  # the flags that stood on the command line, even if at their defaults

    def replace(self, **values: Any) -> "Args":
        """Returns a copy in which these flags have other values."""
        copy = Args(**vars(self) | values)
        copy.parser = self.parser
        copy.typed = self.typed
        return copy


class Parser(ArgumentParser):
    """An ArgumentParser whose `--help` shows the flags that a person tunes, and whose `--help_all` shows all."""

    def __init__(self, description: str | None, usage: str = "[flags]"):
        super().__init__(description=description, usage=f"%(prog)s {usage}", formatter_class=_Help, add_help=False)
        self.rare: list[Action] = []  # the flags that only --help_all shows
        self.rules: list[tuple[Callable[[Args], Any], str]] = []
        self.add_argument("-h", "--help", "--help_all", action=_ShowHelp, nargs=0, default=SUPPRESS, help=SUPPRESS)

    def group(self, title: str) -> tuple[AddFlag, AddFlag]:
        """Starts a group of flags, and returns two functions that add a flag to it.

        --help shows the flags of the first function. Only --help_all shows those of the second.
        """
        add = self.add_argument_group(title).add_argument

        def add_rare(*names: str, **options: Any) -> None:
            self.rare.append(add(*names, **options))

        return add, add_rare

    def refuse(self, is_broken: Callable[[Args], Any], message: str) -> None:
        """Adds a rule: `check_flags` raises a UserError with this message where `is_broken(args)` is true."""
        self.rules.append((is_broken, message))

    def error(self, message: str) -> NoReturn:
        """Exits with argparse's message, in which any password or key is masked."""
        words = without_secrets(message.split(" "))
        super().error(" ".join(words))

    def defaults(self) -> dict[str, Any]:
        """Returns each flag's default, as it would be parsed if typed. `set_defaults` wins over `add_argument`."""
        defaults = dict(self._defaults)
        for action in self._actions:
            if action.default is not SUPPRESS:
                defaults[action.dest] = self._as_if_typed(action, defaults.get(action.dest, action.default))
        return defaults

    def _as_if_typed(self, action: Action, default: Any) -> Any:
        """Converts and checks a default by its flag's type and choices. Exits with a message if it is invalid."""
        if default is None or action.nargs == 0:
            return default
        if isinstance(default, list | tuple):
            return [self._converted(action, item) for item in default]
        value = self._converted(action, default)
        return [value] if action.nargs in ("+", "*") else value

    def _converted(self, action: Action, value: Any) -> Any:
        try:
            if action.type and type(value) in (str, int, float):
                value = self._get_value(action, str(value))
            self._check_value(action, value)
        except ArgumentError as error:
            self.error(f"the script's default for {error}")
        return value

    def parse_args(self, argv: Any = None) -> Args:  # type: ignore[override]
        """Parses a command line. A flag with a default is not required, and a typed list replaces the default list."""
        defaults = self.defaults()
        for action in self._actions:
            if defaults.get(action.dest) is not None:
                action.required = False
        # argparse leaves alone what a namespace already holds, so whatever is still None afterwards was not typed.
        parsed = super().parse_args(argv, Namespace(**dict.fromkeys(defaults)))
        typed = {name: value for name, value in vars(parsed).items() if value is not None}
        args = Args(**defaults | typed)
        args.parser = self
        args.typed = set(typed)
        return args


class _Help(RawDescriptionHelpFormatter):
    """Formats the help in wide lines, with each flag's default."""

    def __init__(self, prog: str):
        super().__init__(prog, max_help_position=36, width=140)

    def _get_help_string(self, action: Action) -> str:
        if action.default in (None, []) or action.default is False:
            return f"{action.help}"
        return f"{action.help} (default: %(default)s)"

    def _get_default_metavar_for_optional(self, action: Action) -> str:
        if action.type in (None, str):
            return action.dest.rpartition("_")[2].upper()  # DIR for --output_dir
        return "N"


class _ShowHelp(Action):
    """Prints the help and exits. Only `--help_all` includes the rare flags."""

    def __call__(self, parser: Any, _: Any, __: Any, option: str | None = None) -> None:
        if option != "--help_all" and parser.rare:
            parser.epilog = f"--help_all shows {len(parser.rare)} more flags."
            for action in parser.rare:
                action.help = SUPPRESS
        parser.print_help()
        parser.exit()


def check_flags(args: Args) -> None:
    """Refuses flags that contradict each other, by the rules that were given to `Parser.refuse`."""
    for is_broken, message in args.parser.rules:
        if is_broken(args):
            raise UserError(message)


def as_words(args: Args, names: Collection[str]) -> list[str]:
    """Writes the named flags as the words of a command line. It leaves out defaults, and masks any secret."""
    defaults = args.parser.defaults()
    words = []
    for action in args.parser._actions:
        if action.dest not in names:
            continue
        value = vars(args)[action.dest]
        if value is None or value == defaults[action.dest]:
            continue
        flag = action.option_strings[0]
        if isinstance(action, BooleanOptionalAction) and not value:
            words.append(action.option_strings[1])  # the --no- form
        elif action.nargs == 0:
            words.append(flag)
        elif action.nargs in ("+", "*"):
            words += [flag, *map(str, value)]
        else:
            words.append(f"{flag}={value}")
    return without_secrets(words)
