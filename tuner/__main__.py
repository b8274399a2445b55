"""The `tuner` program."""

import sys
from contextlib import suppress

from tuner.live.command import exec_with_tuner


def main() -> None:
    # Loading the parser takes longer than all else that `tuner run` adds to a warm start.
    match sys.argv[1:]:
        case ["run", "--", *command] | ["run", *command] if command and not command[0].startswith("-"):
            with suppress(OSError, ValueError):  # The parsed command tries again, and says what is wrong.
                exec_with_tuner(command)
    from tuner import cli

    cli.main()


if __name__ == "__main__":
    main()
