import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.List;
import java.util.Optional;
import java.util.Properties;
import java.util.Set;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.common.utils.Bytes;
import org.apache.kafka.streams.CloseOptions;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.processor.StreamPartitioner;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.StoreBuilder;
import org.apache.kafka.streams.state.Stores;

/**
 * The benchmark's rules in Kafka Streams: for each order, the amounts of the rows that pass their filter must sum
 * to zero within the grace period.
 *
 * <p>For each run, standard input has three lines: the application id, the prefix of the input topics, and the
 * state directory. A fourth line stops the run.
 */
public final class Reconcile {
    /**
     * A side selects the rows with status, or all rows if status is empty. Amounts are in yuan or else in fen.
     */
    record Side(String name, String status, boolean isInYuan, boolean isSubtracted) {
        static Side parse(String text) {
            String[] parts = text.split(":");
            return new Side(parts[0], parts[1], Boolean.parseBoolean(parts[2]), Boolean.parseBoolean(parts[3]));
        }
    }

    record Job(String brokers, int partitionCount, long graceMillis, boolean hasManyRowsPerKey, boolean isDebezium,
            List<Side> sides) {}

    static void main(String[] args) throws IOException {
        Job job = new Job(args[0], Integer.parseInt(args[1]), Long.parseLong(args[2]), Boolean.parseBoolean(args[3]),
                Boolean.parseBoolean(args[4]), Arrays.stream(args).skip(5).map(Side::parse).toList());
        BufferedReader stdin = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        int runNumber = 1;
        for (String applicationId = stdin.readLine(); applicationId != null;
                applicationId = stdin.readLine(), runNumber++) {
            EventLogger eventLogger = new EventLogger(runNumber, job.partitionCount() * (job.isDebezium() ? 1 : 2));
            KafkaStreams streams = new KafkaStreams(buildTopology(job, applicationId, stdin.readLine(), eventLogger),
                    buildProperties(job, applicationId, stdin.readLine()));
            streams.setStateListener(eventLogger);
            streams.setGlobalStateRestoreListener(eventLogger);
            streams.start();
            stdin.readLine();
            streams.close(CloseOptions.groupMembershipOperation(CloseOptions.GroupMembershipOperation.LEAVE_GROUP));
            eventLogger.logOnce("stopped");
        }
    }

    private static Topology buildTopology(Job job, String applicationId, String inputPrefix, EventLogger eventLogger) {
        List<String> topics = job.sides().stream().map(side -> inputPrefix + side.name()).toList();
        // A record with no key is a watermark, which every partition needs.
        Optional<Set<Integer>> allPartitions =
                Optional.of(IntStream.range(0, job.partitionCount()).boxed().collect(Collectors.toSet()));
        StreamPartitioner<byte[], byte[]> orderPartitioner = (topic, key, value, partitionCount) -> key == null
                ? allPartitions
                : Optional.of(Set.of(Math.floorMod(Arrays.hashCode(key) * 0x9e3779b9 >>> 8, partitionCount)));

        Topology topology = new Topology()
                .addSource("input", topics.toArray(String[]::new))
                .addProcessor("extract", () -> new ExtractProcessor(job, topics, eventLogger), "input")
                .addSink("to-rows", applicationId + ".rows", orderPartitioner, "extract")
                .addSource("rows", applicationId + ".rows")
                .addProcessor("match", () -> job.hasManyRowsPerKey()
                        ? new RowEntryMatchProcessor(job) : new OrderEntryMatchProcessor(job), "rows")
                .addStateStore(createStore(MatchProcessor.STORE_NAME), "match")
                .addSink("cases", applicationId + ".cases", "match");
        return job.isDebezium()
                ? topology
                : topology.addStateStore(createStore(ExtractProcessor.STORE_NAME), "extract");
    }

    /**
     * Caching is disabled: an entry is written only a few times, so the record cache costs more than it saves.
     */
    private static StoreBuilder<KeyValueStore<Bytes, byte[]>> createStore(String name) {
        return Stores.keyValueStoreBuilder(Stores.persistentKeyValueStore(name), Serdes.Bytes(), Serdes.ByteArray())
                .withCachingDisabled();
    }

    private static Properties buildProperties(Job job, String applicationId, String stateDirectory) {
        Properties properties = new Properties();
        properties.put("application.id", applicationId);
        properties.put("bootstrap.servers", job.brokers());
        properties.put("state.dir", stateDirectory);
        properties.put("processing.guarantee", "at_least_once");
        properties.put("default.key.serde", Serdes.ByteArraySerde.class);
        properties.put("default.value.serde", Serdes.ByteArraySerde.class);
        properties.put("num.stream.threads", Runtime.getRuntime().availableProcessors());
        properties.put("rocksdb.config.setter", RocksDBTuning.class);
        properties.put("enable.metrics.push", false);
        properties.put("producer.acks", "all");
        properties.put("producer.compression.type", "snappy");
        properties.put("producer.batch.size", 256 << 10);
        properties.put("producer.linger.ms", 100);
        properties.put("producer.buffer.memory", 64 << 20);
        properties.put("consumer.max.poll.records", 2000);
        properties.put("consumer.receive.buffer.bytes", -1);
        properties.put("restore.consumer.max.poll.records", 20_000);
        properties.put("buffered.records.per.partition", 2000);
        return properties;
    }
}
