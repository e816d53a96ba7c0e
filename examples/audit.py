"""A subscriber that prints each denial. It needs `pip install nats-py msgpack`.

Usage: python3 audit.py "$SANDKEEP_AUDITOR_URL" [LAST_SEQUENCE_SEEN]
"""

import asyncio
import sys

import msgpack  # type: ignore[import-untyped]
import nats
from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy

STREAM = "SANDKEEP_EVENTS"


async def follow(url: str, after: int) -> None:
    # The other servers of a cluster are found through the first.
    jetstream = (await nats.connect(url.split(",")[0])).jetstream()
    config = ConsumerConfig(
        filter_subject="sandkeep.v1.evt.*.*.denied",
        deliver_policy=DeliverPolicy.BY_START_SEQUENCE,
        opt_start_seq=after + 1,
        ack_policy=AckPolicy.NONE,
        inactive_threshold=60,
    )
    consumer = await jetstream.add_consumer(STREAM, config)
    events = await jetstream.pull_subscribe_bind(consumer.name, stream=STREAM)
    while True:
        try:
            messages = await events.fetch(100)
        except TimeoutError:
            continue
        for message in messages:
            event = msgpack.unpackb(message.data)
            what = event["data"].get("host") or event["data"]["tool"]
            sequence = message.metadata.sequence.stream
            print(f"{sequence} {event['sandbox']} was denied {what!r}", flush=True)


if __name__ == "__main__":
    asyncio.run(follow(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 0))
