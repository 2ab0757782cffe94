"""A model's chat template: the Jinja program that writes a conversation out as one text."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any

from meshipu.errors import UserError, import_extra

Messages = Sequence[Mapping[str, Any]]


class Template:
    """Gives a template the settings, filters and names that Hugging Face's models count on.

    Args:
        text: The template. It came with a download, so it runs in Jinja's sandbox.
        names: The special tokens, such as `bos_token`.
        source: The file that errors name.
    """

    def __init__(self, text: str, names: Mapping[str, str], source: str) -> None:
        self._name = f"The chat template in {source}"
        jinja2 = import_extra("jinja2", "huggingface", self._name)
        from jinja2 import ext, sandbox

        class Generation(ext.Extension):
            """Lets through the tag with which some templates mark an answer."""

            tags = {"generation"}  # noqa: RUF012

            def parse(self, parser: Any) -> Any:
                next(parser.stream)
                return parser.parse_statements(("name:endgeneration",), drop_needle=True)

        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, Generation]
        )
        environment.filters["tojson"] = _to_json
        try:
            self._program = environment.from_string(text, {**names, "raise_exception": _refuse})
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"{self._name} is wrong on its line {error.lineno}: {error}") from None

    def render(
        self,
        messages: Messages,
        prompting: bool,
        tools: Any = None,
        now: datetime.datetime | None = None,
    ) -> str:
        """Writes `messages` out, and then, if `prompting`, the start of the assistant's turn."""
        try:
            return self._program.render(
                messages=messages,
                add_generation_prompt=prompting,
                tools=tools,
                documents=None,
                strftime_now=(now or datetime.datetime.now()).strftime,
            )
        except Exception as error:  # A template can raise whatever Python can.
            reason = str(error).rstrip(".")
            raise UserError(f"{self._name} refuses these messages: {reason}.") from None


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> None:
    raise ValueError(reason)
