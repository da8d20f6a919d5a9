import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** A Java client with the interface of clientProgram in programs_test.go. */
public final class Client {
    static void main(String[] args) throws Exception {
        if (args.length > 1) {
            consumeTopics(args[0], Arrays.asList(args).subList(1, args.length));
        } else {
            produceLines(args[0]);
        }
    }

    private static void consumeTopics(String address, List<String> topics) {
        Map<String, Object> config = Map.of(
            "bootstrap.servers", address, "group.id", topics.getFirst(), "auto.offset.reset", "earliest");
        try (var consumer = new KafkaConsumer<>(config, new StringDeserializer(), new StringDeserializer())) {
            consumer.subscribe(topics);
            while (true) {
                for (var record : consumer.poll(Duration.ofSeconds(1))) {
                    IO.println("record\t" + record.topic() + "\t" + record.value());
                }
            }
        }
    }

    private static void produceLines(String address) throws Exception {
        Map<String, KafkaProducer<String, String>> producers = new HashMap<>();
        for (String line; (line = IO.readln()) != null; ) {
            String[] fields = line.split("\t");
            var producer = producers.computeIfAbsent(fields[1], settings -> createProducer(address, settings));
            boolean isTransactional = fields[1].contains("transactional.id");
            if (isTransactional) {
                producer.beginTransaction();
            }
            List<Future<?>> results = new ArrayList<>();
            for (int i = 2; i < fields.length; i++) {
                var record = new ProducerRecord<>(fields[0], "key", fields[i]);
                record.headers().add("trace", "1".getBytes());
                results.add(producer.send(record));
            }
            producer.flush();
            if (isTransactional) {
                producer.commitTransaction();
            }
            for (var result : results) {
                try {
                    result.get();
                    IO.println("result\t");
                } catch (ExecutionException e) {
                    IO.println("result\t" + e.getCause());
                }
            }
        }
    }

    private static KafkaProducer<String, String> createProducer(String address, String settings) {
        Map<String, Object> config = new HashMap<>(Map.of("bootstrap.servers", address, "linger.ms", "100"));
        for (String setting : settings.split(",")) {
            String[] pair = setting.split("=", 2);
            config.put(pair[0], pair[1]);
        }
        var producer = new KafkaProducer<>(config, new StringSerializer(), new StringSerializer());
        if (config.containsKey("transactional.id")) {
            producer.initTransactions();
        }
        return producer;
    }
}
