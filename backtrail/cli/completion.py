"""`completion`."""

from argparse import Namespace

from argcomplete.shell_integration import shellcode

from backtrail.cli.terminal import say_json


def completion(arguments: Namespace) -> int:
    code = shellcode(["backtrail"], shell=arguments.shell)
    if arguments.json:
        say_json({"shell": arguments.shell, "code": code})
    else:
        print(code)
    return 0
