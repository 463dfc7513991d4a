"""`kvfold chat`: each line is a question, or a command."""

import itertools
import os
import re
from pathlib import Path

import typer

from ..errors import CacheError
from . import inputs
from .conversation import Conversation

HELP = "/reset starts again, /save FILE saves the conversation, and /quit or Ctrl-D ends it."
# A question may begin with a path, such as /usr/bin.
_COMMAND = re.compile(r"/([a-z]+)(?:\s+(.*))?", re.IGNORECASE)


def run(conversation: Conversation) -> None:
    if inputs.is_typed():
        typer.echo(HELP, err=True)
    line = None
    for line in itertools.takewhile(lambda x: x.lower() != "/quit", inputs.typed_lines()):
        try:
            _take(conversation, line)
        except CacheError as error:
            if not inputs.is_typed():  # a script's later lines count on this one
                raise
            typer.echo(f"Error: {error}", err=True)
    if line is None and conversation.document:  # no turn has saved it
        conversation.save(conversation.request.save_cache)


def _take(conversation: Conversation, line: str) -> None:
    command, usual = _COMMAND.fullmatch(line), conversation.request.save_cache
    name, argument = (command[1].lower(), command[2]) if command else (None, None)
    if name == "save":
        path = Path(os.path.expanduser(argument.strip("\"'"))) if argument else usual
        if path is None:
            raise CacheError("/save needs a file, as in: /save chat.kv")
        inputs.check_saving(path, conversation.request.load_cache)
        conversation.save(path)
        typer.echo(f"Saved {len(conversation.ids):,} tokens as {path}. Go on from it with --load-cache.", err=True)
    elif name == "reset" and not argument:
        conversation.reset()
        typer.echo(f"Starting again, {conversation.starting_point}.", err=True)
    elif name == "reset" or (name and not argument):
        raise CacheError(f"{line} is not a command. {HELP}")
    else:
        conversation.ask(line)
        conversation.save(usual)  # after each turn, so that an interruption loses one at the most
