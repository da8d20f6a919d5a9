import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import org.apache.kafka.common.utils.Bytes;

/** Stores an order's state and rows as one value, which suits orders with few rows. */
final class OrderEntryMatchProcessor extends MatchProcessor {
    private static final class Order {
        long state = PASSING;
        final List<Row> rows = new ArrayList<>(3);

        Order(byte[] stored) {
            if (stored != null) {
                ByteBuffer input = ByteBuffer.wrap(stored);
                state = input.getLong();
                while (input.hasRemaining()) {
                    rows.add(Row.read(input));
                }
            }
        }

        byte[] encode() {
            ByteBuffer output = ByteBuffer.allocate(8 + rows.size() * Row.BYTES).putLong(state);
            rows.forEach(row -> row.write(output));
            return output.array();
        }
    }

    OrderEntryMatchProcessor(Reconcile.Job job) {
        super(job);
    }

    @Override
    void restoreEntry(Bytes key, ByteBuffer value) {
        long state = value.getLong();
        if (state > 0) {
            deadlines.put(key, state);
        }
    }

    @Override
    void applyRow(Bytes key, Row row, long timeMillis) {
        Order order = new Order(store.get(key));
        order.rows.removeIf(other -> other.side() == row.side() && other.id() == row.id());
        if (row.amount() != null) {
            order.rows.add(row);
        }
        order.state = computeNextState(key, order.state, sumAmounts(order.rows), timeMillis);
        store.put(key, order.rows.isEmpty() ? null : order.encode());
    }

    @Override
    void markCaseOpen(Bytes key) {
        Order order = new Order(store.get(key));
        order.state = OPEN;
        store.put(key, order.encode());
    }

    @Override
    List<Row> listRows(Bytes key) {
        return new Order(store.get(key)).rows;
    }
}
