"""`GenerateRequest.resume`: a stream goes on from any of its messages, with the same bits."""

import json
import random

import pytest

from octavo_common.protos import generation_pb2 as pb
from tests.support import chat_models, puppet
from tests.support.chat_models import RECORD, grpc_chat
from tests.support.servers import (
    beam_request,
    chat,
    fails,
    joined,
    random_prompt,
    request,
    scheduler,
    wait_until,
)

PROMPT = random_prompt(40)
SAMPLED = {"temperature": 1, "max_tokens": 40, "logprobs": True}  # with no seed
THINKS = {"ignore_eos": False, "thinking_token_budget": 9}
TEXT_STOPS = list(range(30, 300, 3))  # within a value, they are text
REQUESTS = {
    "penalties": request(PROMPT, n=3, presence_penalty=1, repetition_penalty=1.3, **SAMPLED),
    "stop strings": request(PROMPT, n=4, stop=["w1 w", "e w", "2 w"], min_tokens=3, **SAMPLED),
    "stop tokens": request(PROMPT, n=4, stop_token_ids=TEXT_STOPS[:30], **SAMPLED),
    "bad words": request("one", bad_words=["w1 w2", "two"], top_k=3, **SAMPLED),
    "scores": request(PROMPT, prompt_logprobs=True, return_token_ids=True, **SAMPLED),
    "echo": request(
        None, n=2, chat=grpc_chat(tools=[], continue_final_message=True, echo=True), **SAMPLED
    ),
    "beams": beam_request(PROMPT, 24, logprobs=True, top_logprobs=20),
    "reasoning": request(None, n=2, chat=chat("Think.", open=True), **SAMPLED | THINKS),
    "reasoning, then calls": request(
        None,
        n=2,
        chat=grpc_chat(tool_choice={"mode": "MODE_REQUIRED"}, template_kwargs={"open": True}),
        **SAMPLED | THINKS | {"max_tokens": 160},
    ),
    "a schema": request(
        PROMPT, n=2, constraint={"json_schema": json.dumps(RECORD)}, **SAMPLED | {"max_tokens": 90}
    ),
    "forced from the start": request(
        PROMPT, n=2, constraint={"regex": "(<=>;<=>;[a-z]{2}){3}"}, frequency_penalty=1, **SAMPLED
    ),
    "stop tokens in a value": request(
        PROMPT, n=4, constraint={"regex": "[a-z0-9 ]{20,}"}, stop_token_ids=TEXT_STOPS, **SAMPLED
    ),
}


def resumed(original, messages):
    """The request that goes on after those messages."""
    message = pb.GenerateRequest()
    message.CopyFrom(original)
    message.resume.checkpoint = [each.checkpoint for each in messages if each.checkpoint][-1]
    for index in range(original.n or 1):
        message.resume.choices.add(token_ids=joined(messages, index).token_ids)
    return message


def whole(messages, n):
    usage = messages[-1].usage
    return (
        [joined(messages, index) for index in range(n or 1)],
        [entry for each in messages for entry in (*each.prompt_logprobs, *each.prompt_token_ids)],
        (usage.prompt_tokens, usage.completion_tokens, usage.reasoning_tokens),
        {(each.seed, each.fingerprint) for each in messages},
        messages[-1].weights,
    )


def stream(server, message):
    return list(server.api.StreamGenerate(message, timeout=120))


@pytest.mark.parametrize("name", REQUESTS)
def test_a_stream_goes_on_from_any_message_with_the_same_bits(agent, name):
    original = REQUESTS[name]
    messages = stream(agent, original)
    assert messages[0].checkpoint and not any(each.checkpoint for each in messages[1:])
    assert len(messages) > 1
    ends = [i + 1 for i, m in enumerate(messages) if any(c.finish_reason for c in m.choices)]
    others = random.Random(0).choices(range(1, len(messages) + 1), k=10)
    for cut in {1, 2, *ends[:4], len(messages), *others}:
        rest = stream(agent, resumed(original, messages[:cut]))
        assert whole(messages[:cut] + rest, original.n) == whole(messages, original.n), cut
    wait_until(agent.is_idle)


def test_the_delivered_tokens_cost_one_prefill_and_are_billed_as_a_prompt(bare, worker):
    call = bare.stream(PROMPT, max_tokens=9, cache_salt="first")
    worker.say_after_prompt([7])
    first = next(call)
    call.cancel()
    wait_until(bare.is_idle)
    worker.answer_until(lambda: not worker.socket.poll(50), 7)
    names = "team_prompt_tokens_total", "team_generation_tokens_total"
    wait_until(lambda: [e for e in bare.process.events("request ended") if e["id"] == first.id])
    prompt, generated = map(bare.metric, names)
    message = resumed(request(PROMPT, max_tokens=9), [first])
    message.resume.choices[0].token_ids.extend([8] * 6)
    reply = bare.api.Generate.future(message, timeout=60)
    assert worker.say_after_prompt([9, 9]) == [*PROMPT, 7, *[8] * 6]
    assert (reply.result().choices[0].token_ids, reply.result().usage.completion_tokens) == (
        [9, 9],
        9,
    )
    (line,) = wait_until(
        lambda: [e for e in bare.process.events("request ended") if "resumes" in e]
    )
    assert (line["resumes"], line["resumed_tokens"], line["completion_tokens"]) == (first.id, 7, 9)
    wait_until(lambda: [*map(bare.metric, names)] == [prompt + 47, generated + 2])


def test_what_no_stream_could_have_delivered_is_refused_and_harms_no_other_call(agent):
    def changed(name, change):
        message = resumed(REQUESTS[name], stream(agent, REQUESTS[name])[:1])
        change(message)
        return message

    def with_tokens(name, tokens):
        return changed(
            name, lambda m: m.resume.choices[0].CopyFrom(pb.ResumedChoice(token_ids=tokens))
        )

    cases = [
        (changed("scores", lambda m: m.resume.ClearField("checkpoint")), "resume.checkpoint"),
        (changed("scores", lambda m: setattr(m.resume, "checkpoint", b"{}")), "resume.checkpoint"),
        (changed("scores", lambda m: m.resume.choices.add()), "resume.choices"),
        (with_tokens("scores", [10**6]), "resume.choices"),
        (with_tokens("scores", [5] * 41), "resume.choices"),
        (with_tokens("stop tokens", [TEXT_STOPS[0], 5]), "past its end"),
        (with_tokens("a schema", [200] * 9), "do not fit"),
        (with_tokens("forced from the start", [200]), "do not fit"),
    ]
    for message, words in cases:
        with fails("INVALID_ARGUMENT", "INVALID_FIELD", words):
            stream(agent, message)
    for message, words in [
        (changed("scores", lambda m: m.token_ids.ids.append(5)), "another prompt"),
        (changed("scores", lambda m: setattr(m.sampling, "top_p", 0.5)), "sampling"),
        (changed("scores", lambda m: setattr(m.stopping, "ignore_eos", False)), "stopping"),
        (with_tokens("beams", [5, 5, 5]), "other tokens"),
    ]:
        with fails("FAILED_PRECONDITION", "CANNOT_RESUME", words):
            stream(agent, message)
    assert stream(agent, REQUESTS["a schema"])[-1].usage.completion_tokens
    wait_until(agent.is_idle)


def test_another_hour_a_larger_cache_and_other_numerics_go_on_but_other_weights_do_not(tmp_path):
    folder = chat_models.write(tmp_path / "model", "plain")
    clock = "{{ strftime_now('%Y-%m-%d %H:%M:%S.%f') }}"
    (tmp_path / "t.jinja").write_text(clock + chat_models.FAMILIES["plain"][0])
    original = request(None, chat=chat("one " * 99), max_tokens=None, truncate_prompt_tokens=-1)
    original.truncation_side, original.stopping.min_tokens = "right", 4
    (folder / "model.safetensors").unlink()  # so that the workers say which weights are served

    with scheduler(folder, chat_template=tmp_path / "t.jinja") as server:
        with puppet.join(server, num_blocks=4, weights_digest="a", fingerprint="old") as worker:
            call = server.api.StreamGenerate(original, timeout=60)
            prompt = worker.say_after_prompt([7])
            message = resumed(original, [next(call)])
            call.cancel()
        waiting = server.api.Generate.future(message, timeout=60)  # before there is any worker
        wait_until(server.num_requests)
        with puppet.join(server, weights_digest="a", fingerprint="new") as worker:
            assert worker.say_after_prompt([8] * 3) == [*prompt, 7]
            reply = waiting.result()
        assert (reply.fingerprint, reply.usage.completion_tokens) == ("old+new", 4)

        waiting = server.api.Generate.future(message, timeout=60)
        wait_until(server.num_requests)
        with puppet.join(server, weights_digest="b"):
            for each in (waiting, server.api.Generate.future(message, timeout=60)):
                with fails("FAILED_PRECONDITION", "CANNOT_RESUME", f"the weights {reply.weights}"):
                    each.result()
