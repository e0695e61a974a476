"""Reads a chat's messages from a terminal, with line editing and history."""

from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output


def typed_messages() -> Iterator[str]:
    """Yield messages until Ctrl-D. Ctrl-C drops what has been typed."""
    keys = KeyBindings()
    keys.add("enter")(_enter)
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    # If standard output is a file, the typing shows on standard error, and the file gets only the replies.
    output = create_output(always_prefer_tty=True)
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=output)
    while True:
        try:
            message = session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        yield message


def _enter(event: KeyPressEvent) -> None:
    """Send the message, unless more text came with the key. That is a paste on a terminal that does not mark them."""
    waiting = [press.key for press in event.key_processor.input_queue]
    is_pasted = any(not isinstance(key, Keys) for key in waiting)
    if is_pasted and not event.current_buffer.text.startswith("/"):
        event.current_buffer.insert_text("\n")
    else:
        event.current_buffer.validate_and_handle()
