package main

import (
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/internal/codec"
	"tallygate/test/servers"
)

// caseWatcher consumes a deployment's cases, and fails on any that is not expected.
type caseWatcher struct {
	client  *kgo.Client
	topic   string
	decoder codec.JSONDecoder
	// timeout grows with the input, because a side may read all of it before its first verdict.
	timeout   time.Duration
	readCount int64
	// expectedStates and actualStates map keys to case states. pendingCount counts the keys in which they differ.
	expectedStates, actualStates map[string]string
	pendingCount                 int
}

// watchCases returns a watcher that expects an open case for each fault of summary.
func watchCases(t servers.T, kafka *servers.Kafka, prefix string, summary inputSummary) *caseWatcher {
	watcher := &caseWatcher{
		topic:          prefix + ".cases",
		timeout:        servers.DefaultTimeout + time.Duration(summary.recordCount)*50*time.Microsecond,
		expectedStates: map[string]string{}, actualStates: map[string]string{},
	}
	watcher.client = kafka.NewClient(t, kgo.ConsumeTopics(watcher.topic), kgo.FetchMaxWait(100*time.Millisecond))
	watcher.expectState("open", summary.faults)
	return watcher
}

func (watcher *caseWatcher) expectState(state string, faults []fault) {
	for _, f := range faults {
		watcher.expectedStates[f.formatKey()] = state
	}
	watcher.pendingCount += len(faults)
}

func (watcher *caseWatcher) pollCases(t servers.T) {
	for _, record := range pollRecords(watcher.client, time.Second) {
		value, _ := watcher.decoder.Parse(record.Value) // An invalid record has no state, and fails below.
		key, state := value.Get("key").String(), value.Get("state").String()
		require.True(t, state != "" && state == watcher.expectedStates[key], "unexpected case: %s", record.Value)
		watcher.readCount++
		if watcher.actualStates[key] != state {
			watcher.actualStates[key] = state
			watcher.pendingCount--
		}
	}
}

// waitForExpected returns when every key has its expected state.
func (watcher *caseWatcher) waitForExpected(t servers.T, processes ...*servers.Process) {
	for deadline := time.Now().Add(watcher.timeout); watcher.pendingCount > 0; watcher.pollCases(t) {
		for _, p := range processes {
			require.True(t, p.IsRunning() && time.Now().Before(deadline),
				"exit or timeout while %d of %d faults have no verdict", watcher.pendingCount,
				len(watcher.expectedStates))
		}
	}
}

// drainCases checks the remainder of the topic. Its producers must have stopped.
func (watcher *caseWatcher) drainCases(t servers.T) {
	end := countRecords(t, watcher.client, watcher.topic)
	servers.WaitUntil(t, "the last cases", func() bool {
		if watcher.readCount < end {
			watcher.pollCases(t)
		}
		return watcher.readCount >= end
	})
}

// measureUntilVerdicts measures processes until they have opened a case for every fault, and then calls stop.
func (summary inputSummary) measureUntilVerdicts(
	t servers.T, kafka *servers.Kafka, prefix string, stop func(), processes ...*servers.Process,
) sample {
	stopMeter := startMeter(t, kafka, processes...)
	cases := watchCases(t, kafka, prefix, summary)
	cases.waitForExpected(t, processes...)
	measured := stopMeter(summary.recordCount)
	stop()
	cases.drainCases(t)
	return measured
}
