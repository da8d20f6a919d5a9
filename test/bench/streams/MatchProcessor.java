import com.fasterxml.jackson.databind.node.JsonNodeFactory;
import com.fasterxml.jackson.databind.node.ObjectNode;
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
 * Stores each order's rows, and opens a case for an order that fails for the entire grace period. It stores rows
 * and not sums, since delivery is at-least-once. Deadlines are kept in memory, which avoids a second store, and
 * init rebuilds them from the store.
 *
 * <p>An order's state is PASSING, OPEN, or the deadline at which its case opens.
 */
abstract class MatchProcessor implements Processor<byte[], byte[], byte[], byte[]> {
    static final String STORE_NAME = "orders";
    static final long PASSING = 0;
    static final long OPEN = -1;

    private static final int MAX_CASE_ROWS_PER_SIDE = 20;

    protected final Map<Bytes, Long> deadlines = new HashMap<>();
    protected KeyValueStore<Bytes, byte[]> store;

    private final Reconcile.Job job;
    private final long[] inputWatermarks;
    private long currentWatermark;
    private ProcessorContext<byte[], byte[]> context;

    MatchProcessor(Reconcile.Job job) {
        this.job = job;
        inputWatermarks = new long[job.partitionCount()];
    }

    /** Rebuilds the in-memory state from one entry of the store. */
    abstract void restoreEntry(Bytes key, ByteBuffer value);

    abstract void applyRow(Bytes order, Row row, long timeMillis);

    /** Sets an order's stored state to OPEN. */
    abstract void markCaseOpen(Bytes order);

    abstract List<Row> listRows(Bytes order);

    @Override
    public void init(ProcessorContext<byte[], byte[]> context) {
        this.context = context;
        store = context.getStateStore(STORE_NAME);
        try (var entries = store.all()) {
            entries.forEachRemaining(entry -> restoreEntry(entry.key, ByteBuffer.wrap(entry.value)));
        }
        context.schedule(Duration.ofMillis(200), PunctuationType.WALL_CLOCK_TIME, now -> openDueCases());
    }

    @Override
    public void process(Record<byte[], byte[]> record) {
        ByteBuffer value = ByteBuffer.wrap(record.value());
        if (record.key() == null) {
            int upstreamPartition = value.getInt();
            inputWatermarks[upstreamPartition] = Math.max(inputWatermarks[upstreamPartition], value.getLong());
        } else {
            applyRow(Bytes.wrap(record.key()), Row.read(value), record.timestamp());
        }
    }

    /** Returns an order's state after a change. */
    protected long computeNextState(Bytes order, long state, BigDecimal difference, long timeMillis) {
        if (difference.signum() == 0) {
            if (state == OPEN) {
                forwardCase(order, List.of(), "resolved", timeMillis);
            }
            deadlines.remove(order);
            return PASSING;
        }
        if (state == PASSING) {
            state = timeMillis + job.graceMillis();
            deadlines.put(order, state);
        }
        return state;
    }

    static BigDecimal sumAmounts(List<Row> rows) {
        BigDecimal sum = BigDecimal.ZERO;
        for (Row row : rows) {
            sum = sum.add(row.amount());
        }
        return sum;
    }

    private void openDueCases() {
        long minWatermark = Arrays.stream(inputWatermarks).min().orElseThrow();
        if (minWatermark == currentWatermark) {
            return;
        }
        currentWatermark = minWatermark;
        deadlines.entrySet().removeIf(deadline -> {
            if (deadline.getValue() >= currentWatermark) {
                return false;
            }
            forwardCase(deadline.getKey(), listRows(deadline.getKey()), "open", deadline.getValue());
            markCaseOpen(deadline.getKey());
            return true;
        });
    }

    private void forwardCase(Bytes order, List<Row> rows, String state, long timeMillis) {
        ObjectNode json = JsonNodeFactory.instance.objectNode()
                .put("key", new String(order.get(), StandardCharsets.UTF_8))
                .put("state", state)
                .put("difference", sumAmounts(rows).toPlainString());
        for (Row row : rows) {
            var side = json.withArrayProperty(job.sides().get(row.side()).name());
            if (side.size() < MAX_CASE_ROWS_PER_SIDE) {
                side.addObject().put("id", row.id()).put("amount", row.amount().toPlainString());
            }
        }
        context.forward(new Record<>(order.get(), json.toString().getBytes(StandardCharsets.UTF_8), timeMillis));
    }
}
