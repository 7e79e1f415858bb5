import asyncio
import json
import random

import pytest
from aiohttp import test_utils, web

from octavo.bench import report, servers
from octavo.bench.driver import Trace, drive, poisson_arrivals
from octavo.bench.loads import LOADS, Job
from tests.support.servers import octavo


def bench(*arguments):
    done = octavo("bench", "--json", *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def conversation(*turns):
    return {"conversations": [{"from": speaker, "value": text} for speaker, text in turns]}


def test_the_figures_of_known_traces():
    summary = report.summarise(
        [
            Trace(10, 3, sent=0, message_times=[1, 2, 4], ended=4, output_tokens=3),
            Trace(20, 5, sent=2, message_times=[5], ended=8, output_tokens=2),
            Trace(99, 9, sent=1, ended=1, error="refused"),
        ]
    )
    assert (summary["output_tokens_per_second"], summary["prompt_tokens"]) == (5 / 8, 30)
    assert (summary["cut_short"], summary["errors"]) == (1, {"refused": 1})
    assert {name: figures["p50"] for name, figures in summary["latency_seconds"].items()} == {
        "time_to_first_token": 2,
        "inter_token_latency": 1.5,
        "normalized_latency": pytest.approx((4 / 3 + 3) / 2),
        "request_latency": 5,
    }


def test_arrivals_keep_their_rate_and_a_prefix_is_shared():
    assert poisson_arrivals(4000, 20, random.Random(1))[-1] == pytest.approx(200, rel=0.05)
    jobs = LOADS["prefix"].jobs(random.Random(1), 40)
    assert len({tuple(job.prompt[:341]) for job in jobs}) == 1
    assert len({tuple(job.prompt[341:]) for job in jobs}) == 40


def test_a_built_in_load_with_a_table_and_a_plot(tiny, tmp_path):
    plot = tmp_path / "plot.svg"
    arguments = ["--load=prefix", "--requests=5", "--rate=50", "--plot", plot]
    said = octavo("bench", "--address", tiny.address, *arguments).stdout.decode()
    assert [line.split()[2] for line in said.splitlines()[2:4]] == ["1,825", "160"]
    assert "Inter-token latency" in said and "Time to first token" in plot.read_text()


@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
def test_an_openai_server(smollm, stream):
    url = f"--url=http://{smollm.http_address}"
    summary = bench(url, stream, "--requests=3", "--prompt-tokens=9", "--output-tokens=4")
    assert (summary["prompt_tokens"], summary["output_tokens"], summary["failed"]) == (27, 12, 0)
    assert ("time_to_first_token" in summary["latency_seconds"]) == (stream == "--stream")


@pytest.mark.parametrize("over_http", [False, True])
def test_a_sharegpt_file(tiny, tmp_path, over_http):
    records = [
        conversation(("system", "five"), ("human", "one two"), ("gpt", "three"), ("human", "no")),
        conversation(("gpt", "unasked")),
        conversation(("human", "one " * 3000), ("gpt", "too long")),
    ]
    text = "\r\n".join(map(json.dumps, records)) if over_http else json.dumps(records, indent=1)
    (file := tmp_path / "talks.json").write_text(text, "utf-8-sig")
    target = f"--url=http://{tiny.http_address}/v1/" if over_http else f"--address={tiny.address}"
    summary = bench(target, "--sharegpt", file)
    lengths = [tiny.generate(text).usage.prompt_tokens for text in ("one two", "three")]
    assert [summary[k] for k in ("requests", "prompt_tokens", "output_tokens")] == [1, *lengths]


def test_failures_are_counted_and_named(tiny):
    done = octavo("bench", "--json", "--address", tiny.address, "--load=prefill")
    assert (done.returncode, json.loads(done.stdout)["failed"]) == (1, 4)
    assert b"4 of 4 requests failed" in done.stderr and b"context" in done.stderr


@pytest.mark.parametrize(
    ("chunks", "tokens", "error"),
    [
        ([{"text": ""}, {"text": "a"}, {"text": "", "finish_reason": "length"}], 1, ""),
        ([{"text": "a"}], 0, "ended before"),
        ([7], 0, "does not answer as"),
        (None, 0, "--timeout"),
    ],
)
def test_a_server_that_misbehaves(chunks, tokens, error):
    async def complete(_):
        if chunks is None:
            await asyncio.Event().wait()
        events = (f"data: {json.dumps({'choices': [c], 'error': None})}\n\n" for c in chunks)
        return web.Response(text="".join(events))

    async def run():
        app = web.Application()
        app.router.add_post("/v1/completions", complete)
        async with (
            test_utils.TestServer(app, host="127.0.0.1") as mock,
            servers.openai(str(mock.make_url("")), model="any") as server,
        ):
            return await drive(server, [Job([5], 1)], timeout=None if chunks else 0.05)

    (trace,) = asyncio.run(run())
    assert trace.output_tokens == tokens and error in trace.error
    assert trace.error or len(trace.message_times) == 1
