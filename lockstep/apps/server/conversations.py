"""What a request says about a chat besides its messages: tools, reasoning and the template's variables."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidatorFunctionWrapHandler, WrapValidator, field_validator, model_validator

from lockstep import Chat
from lockstep.apps.server.bodies import Body, Json, Many, type_of
from lockstep.apps.server.errors import ApiError, unsupported

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Function(Body):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"]
    function: Function


def check_tool(tool: Any, check: ValidatorFunctionWrapHandler) -> Json:
    """A tool is kept as it was sent, since templates print it with its keys in their order."""
    if type_of(tool) not in ("function", None):
        raise unsupported(f"{type_of(tool)} tools", "tools")
    check(tool)
    return tool


class Conversation(Body):
    """The fields that chat completions, responses and /tokenize have in common."""

    tools: Many[Annotated[Tool, WrapValidator(check_tool)]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None

    # These fields are vLLM's.
    include_reasoning: bool | None = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    @field_validator("tool_choice")
    @classmethod
    def _check_choice(cls, choice: Any) -> Any:
        _read_choice(choice)
        return choice

    @model_validator(mode="after")
    def _check_ending(self) -> Self:
        if (
            self.continue_final_message
            and self.add_generation_prompt
            and "add_generation_prompt" in self.model_fields_set
        ):
            message = "continue_final_message and add_generation_prompt cannot both be true"
            raise ApiError(400, message, "continue_final_message")
        return self

    @property
    def parses(self) -> bool:
        """Whether the reply is split into content, reasoning and calls. If not, all of its text is content."""
        variables = self.chat_template_kwargs
        efforts = self.effort, variables.get("reasoning_effort")
        return (
            bool(self.tools or variables.get("enable_thinking") or variables.get("thinking"))
            or self.include_reasoning is not None
            or any(effort not in (None, "none") for effort in efforts)
        )

    @property
    def effort(self) -> Effort | None:
        return self.reasoning_effort

    @property
    def chat_tools(self) -> list[Any]:
        """The tools, in the form of chat completions."""
        return self.tools

    def with_parsing(self) -> Self:
        return self if self.parses else self.model_copy(update={"include_reasoning": True})

    def chat(self, messages: list[Any]) -> Chat:
        tools, variables = self.chat_tools, self.chat_template_kwargs
        choice, allowed = _read_choice(self.tool_choice)
        if allowed is not None:
            if unknown := allowed - {tool["function"]["name"] for tool in tools}:
                raise ApiError(400, f"tool_choice allows {min(unknown)!r}, which is not among the tools", "tool_choice")
            tools = [tool for tool in tools if tool["function"]["name"] in allowed]
        if self.effort and self.parses:  # Some templates read a level, and the others a switch.
            variables = {"reasoning_effort": self.effort, "enable_thinking": self.effort != "none"} | variables
        return Chat(
            messages,
            tools or None,
            choice,
            self.continue_final_message,
            variables or None,
            add_generation_prompt=self.add_generation_prompt,
            parallel_tool_calls=self.parallel_tool_calls or not tools,
            free_reasoning=self.parses,
            restore_calls=True,
        )


def _read_choice(choice: Any) -> tuple[Any, set[str] | None]:
    """The `tool_choice` for a `Chat`, and the names of the allowed tools if that is not all of them.

    Chat completions put the details of an object under its type, as in `{"type": "function", "function": {"name": N}}`,
    and responses beside it, as in `{"type": "function", "name": N}`.
    """
    match choice:
        case "auto" | "none" | "required":
            return choice, None
        case {"type": "function", "function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            return {"type": "function", "function": {"name": name}}, None
        case {"type": "allowed_tools"}:
            match choice.get("allowed_tools", choice):
                case {"mode": "auto" | "required" as mode, "tools": list(tools)}:
                    if all(type_of(tool) == "function" for tool in tools):
                        return mode, {_read_choice(tool)[0]["function"]["name"] for tool in tools}
    raise ValueError('must be "auto", "none", "required", a named function, or allowed_tools with a mode and functions')
