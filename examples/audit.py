"""A subscriber that prints each denial. It needs `pip install nats-py msgpack`.

Usage: python3 audit.py "$SANDKEEP_AUDITOR_URL" [LAST_SEQUENCE_SEEN...]

For a split log, give the last sequence of each stream. SANDKEEP_NATS_CA, _CERT and _KEY work as
they do for `sandkeep`.
"""

import asyncio
import os
import ssl
import sys
from collections.abc import AsyncIterator
from typing import Any

import msgpack  # type: ignore[import-untyped]
import nats
from nats.js import JetStreamContext
from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy

SEQUENCES_PER_STREAM = 10**13


async def events(
    jetstream: JetStreamContext, number: int, kind: str, after: int
) -> AsyncIterator[tuple[int, Any]]:
    stream = f"SANDKEEP_EVENTS_{number}" if number else "SANDKEEP_EVENTS"
    prefix = f"sandkeep.v1.part.{number}" if number else "sandkeep.v1.evt"
    if (await jetstream.stream_info(stream)).state.last_seq < after:
        sys.exit(
            f"{stream} ends before {after}: it was replaced, or put back from a copy"
        )
    config = ConsumerConfig(
        filter_subject=f"{prefix}.*.{kind}",
        deliver_policy=DeliverPolicy.BY_START_SEQUENCE,
        opt_start_seq=after + 1,
        ack_policy=AckPolicy.NONE,
        inactive_threshold=60,
    )
    consumer = await jetstream.add_consumer(stream, config)
    subscription = await jetstream.pull_subscribe_bind(consumer.name, stream=stream)
    while True:
        try:
            messages = await subscription.fetch(100)
        except TimeoutError:
            continue
        for message in messages:
            sequence = number * SEQUENCES_PER_STREAM + message.metadata.sequence.stream
            yield sequence, msgpack.unpackb(message.data)


async def print_denials(jetstream: JetStreamContext, number: int, after: int) -> None:
    async for sequence, event in events(jetstream, number, "*.denied", after):
        what = event["data"].get("host") or event["data"]["tool"]
        print(f"{sequence} {event['sandbox']} was denied {what!r}", flush=True)


def tls() -> ssl.SSLContext | None:
    ca, certificate, key = (
        os.getenv(f"SANDKEEP_NATS_{name}") for name in ["CA", "CERT", "KEY"]
    )
    if not ca and not certificate:
        return None
    context = ssl.create_default_context(cafile=ca or None)
    if certificate:
        context.load_cert_chain(certificate, key)
    return context


async def follow(url: str, seen: list[int]) -> None:
    # The other servers of a cluster are found through the first.
    jetstream = (await nats.connect(url.split(",")[0], tls=tls())).jetstream()
    after = dict(divmod(sequence, SEQUENCES_PER_STREAM) for sequence in seen)
    async with asyncio.TaskGroup() as readers:
        readers.create_task(print_denials(jetstream, 0, after.get(0, 0)))
        streams = 1
        async for _, split in events(jetstream, 0, "log.split", 0):
            for number in range(streams, split["data"]["streams"]):
                readers.create_task(
                    print_denials(jetstream, number, after.get(number, 0))
                )
            streams = split["data"]["streams"]


if __name__ == "__main__":
    asyncio.run(follow(sys.argv[1], [int(sequence) for sequence in sys.argv[2:]]))
