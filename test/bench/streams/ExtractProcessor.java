import com.fasterxml.jackson.core.JsonFactory;
import com.fasterxml.jackson.core.JsonParser;
import com.fasterxml.jackson.core.JsonToken;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.math.BigDecimal;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.common.utils.Bytes;
import org.apache.kafka.streams.processor.PunctuationType;
import org.apache.kafka.streams.processor.api.Processor;
import org.apache.kafka.streams.processor.api.ProcessorContext;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.KeyValueStore;

/**
 * Converts JSON records to rows keyed by order. The input is partitioned by row id, so a local store has each
 * row's previous order, without a repartition. Debezium's records have a before image, so they need no store.
 *
 * <p>Stream time after a repartition is that of the fastest upstream task, which would open false cases. Each task
 * therefore broadcasts watermarks, and MatchProcessor uses their minimum.
 */
final class ExtractProcessor implements Processor<byte[], byte[], byte[], byte[]> {
    static final String STORE_NAME = "order-of-row";

    private static final JsonFactory JSON_FACTORY = new JsonFactory();

    private final Reconcile.Job job;
    private final Map<String, Byte> sideIndexByTopic = new HashMap<>();
    private final long[] maxTimeBySide;
    private long lastSentWatermark;
    private EventLogger pendingEventLogger;
    private ProcessorContext<byte[], byte[]> context;
    private KeyValueStore<Bytes, byte[]> orderByRowStore;

    /** The columns that the rule reads. order is null if the row does not pass the filter. */
    private record Image(long id, byte[] order, BigDecimal amount, long writtenMillis) {}

    ExtractProcessor(Reconcile.Job job, List<String> topics, EventLogger eventLogger) {
        this.job = job;
        topics.forEach(topic -> sideIndexByTopic.put(topic, (byte) sideIndexByTopic.size()));
        maxTimeBySide = new long[topics.size()];
        pendingEventLogger = eventLogger;
    }

    @Override
    public void init(ProcessorContext<byte[], byte[]> context) {
        this.context = context;
        orderByRowStore = job.isDebezium() ? null : context.getStateStore(STORE_NAME);
        context.schedule(Duration.ofMillis(100), PunctuationType.WALL_CLOCK_TIME, now -> sendWatermark());
    }

    private void sendWatermark() {
        long watermark = Arrays.stream(maxTimeBySide).min().orElseThrow();
        if (watermark > lastSentWatermark) {
            lastSentWatermark = watermark;
            byte[] value = ByteBuffer.allocate(12).putInt(context.taskId().partition()).putLong(watermark).array();
            context.forward(new Record<>(null, value, watermark));
        }
    }

    @Override
    public void process(Record<byte[], byte[]> record) {
        byte side = sideIndexByTopic.get(context.recordMetadata().orElseThrow().topic());
        Image row;
        byte[] previousOrder;
        long timeMillis;
        try (JsonParser parser = JSON_FACTORY.createParser(record.value())) {
            parser.nextToken();
            if (job.isDebezium()) {
                Image before = parser.nextValue() == JsonToken.START_OBJECT ? readImage(parser, side) : null;
                parser.nextValue();
                row = readImage(parser, side);
                previousOrder = before == null ? null : before.order();
                timeMillis = row.writtenMillis();
            } else {
                row = readImage(parser, side);
                previousOrder = replaceOrder(side, row);
                timeMillis = record.timestamp();
            }
        } catch (IOException e) {
            throw new UncheckedIOException(e);
        }
        // The sentinel row with id 0 precedes the measured input.
        if (pendingEventLogger != null && row.id() != 0) {
            pendingEventLogger.logOnce("working");
            pendingEventLogger = null;
        }
        maxTimeBySide[side] = Math.max(maxTimeBySide[side], timeMillis);
        if (previousOrder != null && !Arrays.equals(previousOrder, row.order())) {
            forwardRow(previousOrder, new Row(side, row.id(), null), timeMillis);
        }
        if (row.order() != null) {
            forwardRow(row.order(), new Row(side, row.id(), row.amount()), timeMillis);
        }
    }

    /** Reads a row object. In a plain record, parsing stops at the last field that the rule needs. */
    private Image readImage(JsonParser parser, byte sideIndex) throws IOException {
        Reconcile.Side side = job.sides().get(sideIndex);
        boolean hasFilter = !side.status().isEmpty();
        long id = 0;
        long writtenMillis = 0;
        byte[] order = null;
        BigDecimal amount = null;
        boolean passesFilter = true;
        int remainingFieldCount = job.isDebezium() ? Integer.MAX_VALUE : hasFilter ? 4 : 3;
        for (String field; remainingFieldCount > 0 && (field = parser.nextFieldName()) != null;
                remainingFieldCount--) {
            JsonToken value = parser.nextToken();
            if (field.equals("id")) {
                id = parser.getLongValue();
            } else if (field.equals("order_no")) {
                order = parser.getText().getBytes(StandardCharsets.UTF_8);
            } else if (hasFilter && field.equals("status")) {
                passesFilter = parser.getText().equals(side.status());
            } else if (!side.isInYuan() && field.equals("fen")) {
                amount = BigDecimal.valueOf(parser.getLongValue(), 2);
            } else if (side.isInYuan() && field.equals("yuan")) {
                amount = value == JsonToken.VALUE_STRING ? new BigDecimal(parser.getText()) : parser.getDecimalValue();
            } else if (job.isDebezium() && field.equals("written_ms")) {
                writtenMillis = parser.getLongValue();
            } else {
                parser.skipChildren();
                remainingFieldCount++;
            }
        }
        BigDecimal signedAmount = side.isSubtracted() ? amount.negate() : amount;
        return new Image(id, passesFilter ? order : null, signedAmount, writtenMillis);
    }

    /** Stores the row's order, which may be null, and returns its previous order. */
    private byte[] replaceOrder(byte side, Image row) {
        Bytes key = Bytes.wrap(ByteBuffer.allocate(9).put(side).putLong(row.id()).array());
        byte[] previousOrder = orderByRowStore.get(key);
        if (!Arrays.equals(previousOrder, row.order())) {
            orderByRowStore.put(key, row.order());
        }
        return previousOrder;
    }

    private void forwardRow(byte[] order, Row row, long timeMillis) {
        context.forward(new Record<>(order, row.write(ByteBuffer.allocate(Row.BYTES)).array(), timeMillis));
    }
}
