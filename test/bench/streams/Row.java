import java.math.BigDecimal;
import java.nio.ByteBuffer;

/** One row's contribution to an order, negative if its side is subtracted. A null amount retracts the row. */
record Row(byte side, long id, BigDecimal amount) {
    static final int BYTES = 18;

    private static final byte RETRACTED = Byte.MIN_VALUE;

    static Row read(ByteBuffer input) {
        byte side = input.get();
        long id = input.getLong();
        byte scale = input.get();
        long unscaledAmount = input.getLong();
        return new Row(side, id, scale == RETRACTED ? null : BigDecimal.valueOf(unscaledAmount, scale));
    }

    ByteBuffer write(ByteBuffer output) {
        output.put(side).putLong(id);
        if (amount == null) {
            return output.put(RETRACTED).putLong(0);
        }
        return output.put((byte) amount.scale()).putLong(amount.scaleByPowerOfTen(amount.scale()).longValueExact());
    }
}
