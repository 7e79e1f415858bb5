"""Renders a conversation, and says how the answer to it will be marked up."""

from collections.abc import Mapping
from dataclasses import replace

from octavo_common.errors import FatalError
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.errors import invalid
from octavo_scheduler.frontend.chat import call_ids, described_schema, formats
from octavo_scheduler.frontend.chat.adaptations import Draft
from octavo_scheduler.frontend.chat.clock import Clock
from octavo_scheduler.frontend.chat.conversation import Conversation
from octavo_scheduler.frontend.chat.dialect import Dialect
from octavo_scheduler.frontend.chat.fitting import Fitter
from octavo_scheduler.frontend.chat.formats import Syntax
from octavo_scheduler.frontend.chat.switches import Switches
from octavo_scheduler.frontend.text.escaping import Escaper
from octavo_scheduler.frontend.text.tokenizer import Tokenizer
from octavo_scheduler.json_values import Json


class ChatTemplate:
    """A chat template, and what probing it at start-up has found."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        sources: Mapping[str, str],
        config: SchedulerConfig,
        never_spelled: set[str],
        special_tokens: Json | None = None,
    ) -> None:
        """`sources` are by name. A message may not spell the tokens that are `never_spelled`.

        `special_tokens` are variables, such as `eos_token`, that replace the tokenizer's.
        """
        self._special_tokens = special_tokens or {}
        self._defaults = config.default_chat_template_kwargs or {}
        if reserved := sorted(tokenizer.reserved_variables & self._defaults.keys()):
            raise FatalError(f"--default-chat-template-kwargs: the name {reserved[0]} is reserved")
        self._tokenizer = tokenizer
        self._clock = Clock(sources)
        self._source = source = "\n".join(sources.values())
        self.marker_ids = formats.marker_ids(tokenizer.vocabulary.added_ids)
        self.dialect = dialect = Dialect.of(self._render, [source, *self.marker_ids], config)
        self._switches = Switches(source)
        self.fitter = Fitter(self._render, dialect.calls, dialect.required, self._switches)

        vocabulary = tokenizer.vocabulary
        in_template = {each for each in vocabulary.added_ids if each.strip() and each in source}
        control = {*vocabulary.special_ids, *self.marker_ids, *in_template}
        # An assistant's message may open with reasoning, but Harmony's markers also part messages.
        inline = set(formats.REASONING_FORMATS.values()) - {formats.HARMONY}
        own = {marker for each in inline for marker in each.markers}
        # Templates drop any text before the end-of-reasoning marker in an assistant's message.
        ends = {dialect.reasoning.end} if dialect.reasoning else set()
        if config.trust_chat_control_tokens:
            control = ends = set()
        self._escaper = Escaper(control | never_spelled)
        self._answer_escaper = Escaper(control | never_spelled | {e for e in ends if e in source})
        self._reasoning_escaper = Escaper(control - own | never_spelled)

    def render(self, chat: Conversation) -> str:
        """The prompt, with the caller's text escaped."""
        if reserved := sorted(self._tokenizer.reserved_variables & chat.variables.keys()):
            raise invalid("chat.template_kwargs", f"the name {reserved[0]} is reserved")
        if chat.documents and "documents" not in self._source:
            raise invalid("chat.documents_json", "the chat template would ignore them")
        escaped = self._escaper.json
        variables = {name: escaped(value) for name, value in chat.variables.items()}
        variables |= {n: value for n, value in self._defaults.items() if variables.get(n) is None}
        if isinstance(effort := variables.get("reasoning_effort"), str):
            variables["reasoning_effort"] = self.dialect.efforts.get(effort, effort)
        documents = escaped(chat.documents)
        messages = described_schema.with_descriptions(chat)
        continued = messages[-1] if chat.continue_final_message else None
        return self.fitter.prompt(
            Draft(
                [self._escaped(each, each is continued) for each in messages],
                [escaped(tool.definition) for tool in chat.tools],
                replace(chat, documents=documents, variables=variables),
                self.dialect.calls,
            )
        )

    def syntax(self, chat: Conversation, prompt: str) -> Syntax | None:
        """What to look for in the answer to that prompt, if anything."""
        reasoning = self.dialect.reasoning
        is_open = False
        is_in_text = bool(reasoning and reasoning.text_start and chat.continue_final_message)
        if reasoning and not is_in_text:
            begun = chat.messages[-1]["content"].strip() if chat.continue_final_message else ""
            is_open = prompt.rstrip().endswith(reasoning.start) or (
                prompt.rfind(reasoning.start) > prompt.rfind(reasoning.end)
                and (begun.startswith(reasoning.start) and reasoning.end not in begun)
            )
            if not is_open and (begun or prompt.rstrip().endswith(reasoning.end)):
                reasoning = None
        if not (reasoning or chat.callable_tools):
            return None
        return Syntax(
            marker_ids=self.marker_ids,
            reasoning=reasoning,
            starts_in_reasoning=is_open,
            starts_in_text=is_in_text,
            calls=self.dialect.calls if chat.callable_tools else None,
            tools={tool.name: tool for tool in chat.callable_tools},
            must_call=chat.must_call,
            is_format_foreign=not self.dialect.knows_tools,
            may_call_after_text=not chat.constraint,
        )

    def _render(self, draft: Draft) -> str:
        chat = draft.chat
        name = "tool_use" if draft.tools and "tool_use" in self._clock.sources else "default"
        return self._tokenizer.render(
            self._clock.sources[name],
            draft.messages,
            tools=draft.tools or None,
            documents=chat.documents,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            **self._special_tokens | chat.variables | self._clock.variables(chat.now),
        )

    def _escaped(self, message: Json, is_continued: bool) -> Json:
        escaped: Json = self._escaper.json(message)
        if message["role"] == "system":
            escaped["content"] = self._switches.escaped(escaped["content"])
        if message["role"] == "assistant":
            escaped["content"] = self._escaped_answer(message["content"], is_continued)
        if self.dialect.calls.name == "mistral":
            for call in escaped.get("tool_calls", ()):
                call["id"] = call_ids.for_mistral(call["id"])
            if message["role"] == "tool":
                escaped["tool_call_id"] = call_ids.for_mistral(escaped.get("tool_call_id", ""))
        return escaped

    def _escaped_answer(self, text: str, is_continued: bool) -> str:
        """Keeps reasoning markers unescaped where they open an answer, or are prefilled."""
        reasoning = self.dialect.reasoning
        if is_continued or not reasoning:
            return self._reasoning_escaper.text(text)
        if not text.lstrip().startswith(reasoning.start):
            return self._answer_escaper.text(text)
        thought, end, answer = text.partition(reasoning.end)
        return self._reasoning_escaper.text(thought + end) + self._answer_escaper.text(answer)
