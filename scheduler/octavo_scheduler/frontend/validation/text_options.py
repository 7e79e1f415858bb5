"""Decides how a request's tokens become its text."""

from octavo_common.protos.generation_pb2 import Chat, GenerateRequest
from octavo_scheduler.frontend.model import ServedModel
from octavo_scheduler.frontend.request import TextOptions
from octavo_scheduler.frontend.validation.prompt import Prompt


def text_options(message: GenerateRequest, prompt: Prompt, model: ServedModel) -> TextOptions:
    is_new_text = prompt.chat is not None and not prompt.chat.continue_final_message
    return TextOptions(
        stop_strings=(*message.stopping.stop, *_models_stop_strings(message, model)),
        keeps_stop=message.stopping.include_stop_str_in_output,
        keeps_special_tokens=message.HasField("skip_special_tokens")
        and not message.skip_special_tokens,
        strips_first_space=is_new_text
        and model.tokenizer.vocabulary.strips_first_space
        and not message.HasField("constraint"),  # a constraint counts every character
        syntax=prompt.syntax,
        hides_reasoning=message.HasField("include_reasoning") and not message.include_reasoning,
        echo=_echoed(message.chat) if message.chat.echo else "",
    )


def _models_stop_strings(message: GenerateRequest, model: ServedModel) -> tuple[str, ...]:
    """The model's own stop strings. Like its end tokens, they never cut a constrained value."""
    if message.stopping.ignore_eos or message.HasField("constraint") or message.HasField("beam"):
        return ()
    return model.generation.stop_strings


def _echoed(chat: Chat) -> str:
    """The last message's content, unless the answer is a new turn of another role."""
    opens_turn = not chat.continue_final_message
    if chat.HasField("add_generation_prompt"):
        opens_turn = chat.add_generation_prompt
    last = chat.messages[-1]
    return last.content if last.role == "assistant" or not opens_turn else ""
