import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.processor.StateRestoreListener;

/** Prints each lifecycle event of a run once. The benchmark starts and stops its measurements on them. */
final class EventLogger implements KafkaStreams.StateListener, StateRestoreListener {
    private final int runNumber;
    private final int changelogCount;
    private final Set<String> loggedEvents = ConcurrentHashMap.newKeySet();
    private final Set<TopicPartition> restoredPartitions = ConcurrentHashMap.newKeySet();

    EventLogger(int runNumber, int changelogCount) {
        this.runNumber = runNumber;
        this.changelogCount = changelogCount;
    }

    void logOnce(String event) {
        if (loggedEvents.add(event)) {
            IO.println("run " + runNumber + " " + event);
        }
    }

    @Override
    public void onChange(KafkaStreams.State newState, KafkaStreams.State oldState) {
        if (newState == KafkaStreams.State.ERROR) {
            Runtime.getRuntime().halt(1);
        } else if (newState == KafkaStreams.State.RUNNING) {
            logOnce("running");
        }
    }

    @Override
    public void onRestoreStart(TopicPartition partition, String store, long startOffset, long endOffset) {
        logOnce("restoring");
    }

    @Override
    public void onBatchRestored(TopicPartition partition, String store, long offset, long count) {}

    @Override
    public void onRestoreEnd(TopicPartition partition, String store, long count) {
        if (restoredPartitions.add(partition) && restoredPartitions.size() == changelogCount) {
            logOnce("restored");
        }
    }
}
