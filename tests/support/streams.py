"""Streams of two choices each, which a test may disturb between their start and their end."""

from tests.support.servers import joined


def start(server, requests):
    return [(server.api.StreamGenerate(each, timeout=240), []) for each in requests]


def finish(streams):
    whole = [messages + list(stream) for stream, messages in streams]
    return [[joined(messages, index) for index in range(2)] for messages in whole]
