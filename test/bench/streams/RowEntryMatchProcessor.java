import java.math.BigDecimal;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.common.utils.Bytes;

/**
 * Stores each row as its own entry, so the cost of a change does not depend on its order's row count. Only a
 * failing order has a running difference, which is kept in memory.
 *
 * <p>The key of an order's state is the length-prefixed order number. The key of a row adds its side and its id.
 */
final class RowEntryMatchProcessor extends MatchProcessor {
    private static final class OrderSummary {
        long state = PASSING;
        BigDecimal difference = BigDecimal.ZERO;
    }

    private final Map<Bytes, OrderSummary> failingOrders = new HashMap<>();

    RowEntryMatchProcessor(Reconcile.Job job) {
        super(job);
    }

    private static ByteBuffer allocateKey(Bytes order, int suffixBytes) {
        return ByteBuffer.allocate(1 + order.get().length + suffixBytes)
                .put((byte) order.get().length).put(order.get());
    }

    @Override
    void restoreEntry(Bytes key, ByteBuffer value) {
        Bytes order = Bytes.wrap(Arrays.copyOfRange(key.get(), 1, 1 + key.get()[0]));
        OrderSummary summary = failingOrders.computeIfAbsent(order, absent -> new OrderSummary());
        if (value.remaining() == Row.BYTES) {
            summary.difference = summary.difference.add(Row.read(value).amount());
        } else if ((summary.state = value.getLong()) > 0) {
            deadlines.put(order, summary.state);
        }
        if (summary.state == PASSING && summary.difference.signum() == 0) {
            failingOrders.remove(order);
        }
    }

    @Override
    void applyRow(Bytes order, Row row, long timeMillis) {
        Bytes key = Bytes.wrap(allocateKey(order, 9).put(row.side()).putLong(row.id()).array());
        OrderSummary summary = failingOrders.computeIfAbsent(order, absent -> new OrderSummary());
        byte[] previousRow = store.get(key);
        if (previousRow != null) {
            summary.difference = summary.difference.subtract(Row.read(ByteBuffer.wrap(previousRow)).amount());
        }
        if (row.amount() != null) {
            summary.difference = summary.difference.add(row.amount());
        }
        store.put(key, row.amount() == null ? null : row.write(ByteBuffer.allocate(Row.BYTES)).array());
        setState(order, summary, computeNextState(order, summary.state, summary.difference, timeMillis));
        if (summary.state == PASSING) {
            failingOrders.remove(order);
        }
    }

    private void setState(Bytes order, OrderSummary summary, long state) {
        if (summary.state != state) {
            summary.state = state;
            store.put(Bytes.wrap(allocateKey(order, 0).array()),
                    state == PASSING ? null : ByteBuffer.allocate(8).putLong(state).array());
        }
    }

    @Override
    void markCaseOpen(Bytes order) {
        setState(order, failingOrders.get(order), OPEN);
    }

    @Override
    List<Row> listRows(Bytes order) {
        List<Row> rows = new ArrayList<>();
        try (var entries = store.prefixScan(allocateKey(order, 0).array(), new ByteArraySerializer())) {
            entries.forEachRemaining(entry -> {
                if (entry.value.length == Row.BYTES) {
                    rows.add(Row.read(ByteBuffer.wrap(entry.value)));
                }
            });
        }
        return rows;
    }
}
