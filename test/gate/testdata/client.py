"""A confluent-kafka client with the interface of clientProgram in programs_test.go."""

import sys

from confluent_kafka import Consumer, KafkaError, Message, Producer


def print_fields(*fields: str) -> None:
    sys.stdout.write("\t".join(fields) + "\n")
    sys.stdout.flush()


def consume_topics(address: str, topics: list[str]) -> None:
    consumer = Consumer({"bootstrap.servers": address, "group.id": topics[0], "auto.offset.reset": "earliest"})
    consumer.subscribe(topics)
    while True:
        message = consumer.poll(1)
        if message is not None and message.error() is None:
            print_fields("record", message.topic(), message.value().decode())


def create_producer(address: str, settings: str) -> Producer:
    config = dict(setting.split("=", 1) for setting in settings.split(","))
    producer = Producer({"bootstrap.servers": address, "linger.ms": "100", **config})
    if "transactional.id" in config:
        producer.init_transactions()
    return producer


def send_values(producer: Producer, topic: str, values: list[str], is_transactional: bool) -> list[str]:
    results: list[str] = []

    def record_result(error: KafkaError | None, _: Message) -> None:
        results.append("" if error is None else error.str())

    if is_transactional:
        producer.begin_transaction()
    producer.list_topics(topic)  # Without metadata, the first record can be sent in a batch of its own.
    for value in values:
        producer.produce(topic, value, "key", headers={"trace": "1"}, on_delivery=record_result)
    producer.flush()
    if is_transactional:
        producer.commit_transaction()
    return results


def produce_lines(address: str) -> None:
    producers: dict[str, Producer] = {}
    for line in sys.stdin:
        topic, settings, *values = line.rstrip("\n").split("\t")
        if settings not in producers:
            producers[settings] = create_producer(address, settings)
        for result in send_values(producers[settings], topic, values, "transactional.id" in settings):
            print_fields("result", result)


if len(sys.argv) > 2:
    consume_topics(sys.argv[1], sys.argv[2:])
else:
    produce_lines(sys.argv[1])
