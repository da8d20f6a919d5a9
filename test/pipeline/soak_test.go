//go:build real && measure

package pipeline_test

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/test/servers"
)

var soakDuration = flag.Duration("soak", 30*time.Minute, "the duration of the soak test's load")

const (
	soakChangesPerSecond = 12_000
	// The first third of the samples is the warm-up, and the last third is compared with the second.
	soakSampleCount    = 30
	gateRecordsPerStep = 100
)

// gauge has the samples of one resource. An increase of its median by more than 10% plus tolerance is a leak.
type gauge struct {
	name      string
	tolerance int
	samples   []int
}

func (g *gauge) getMedian(thirdIndex int) int {
	const sampleCount = soakSampleCount / 3
	return slices.Sorted(slices.Values(g.samples[thirdIndex*sampleCount : (thirdIndex+1)*sampleCount]))[sampleCount/2]
}

// readResourceUsage reads the worker's resident memory, goroutine count and open file descriptors. Pebble has a
// descriptor for each sstable, up to its own limit, so those are counted separately.
func (w *worker) readResourceUsage(
	t *testing.T,
) (residentMegabytes, goroutineCount, descriptorCount, sstableCount int) {
	process, err := procfs.NewProc(w.PID())
	require.NoError(t, err)
	stat, err := process.Stat()
	require.NoError(t, err)
	targets, err := process.FileDescriptorTargets()
	require.NoError(t, err)
	for _, target := range targets {
		if strings.HasSuffix(target, ".sst") {
			sstableCount++
		}
	}
	return stat.ResidentMemory() / 1e6, servers.SumSeries(t, w.address, "go_goroutines"), len(targets) - sstableCount,
		sstableCount
}

func TestSoakFindsEveryFaultWithBoundedResourceUse(t *testing.T) {
	f := newFixture(t)
	orders := newWorkload(f)
	gate := servers.FormatAddress(servers.ReservePorts(t, 3))
	f.kafka.CreateTopic(t, f.prefix+"-usage", 3)
	f.writeConfig(`
gate: {listen: "` + gate + `", topics: {$_-usage: {fields: {fen: int}}}}` + workloadSources + workloadRule + `
stages: {}`)
	process := f.startWorker()
	f.expectCases()
	producer := f.kafka.NewClient(t, kgo.SeedBrokers(gate), kgo.DefaultProduceTopic(f.prefix+"-usage"))

	gauges := []*gauge{{name: "resident MB"}, {name: "goroutines", tolerance: 20},
		{name: "file descriptors", tolerance: 10}}
	const stepsPerSecond = soakChangesPerSecond / changesPerTransaction
	startTime, step := time.Now(), 0
	for sample := range soakSampleCount {
		for end := *soakDuration * time.Duration(sample+1) / soakSampleCount; time.Since(startTime) < end; step++ {
			faultCount := 0
			if step%stepsPerSecond == 0 {
				faultCount = 1
			}
			orders.writeTransaction(faultCount)
			records := make([]*kgo.Record, gateRecordsPerStep)
			for i := range records {
				records[i] = kgo.StringRecord(fmt.Sprintf(`{"fen": %d}`, i))
			}
			if faultCount > 0 {
				records[0] = kgo.StringRecord(`{"fen": "none"}`)
			}
			require.NoError(t, producer.ProduceSync(t.Context(), records...).FirstErr())
			time.Sleep(time.Until(startTime.Add(time.Duration(step+1) * time.Second / stepsPerSecond)))
		}
		residentMegabytes, goroutineCount, descriptorCount, sstableCount := process.readResourceUsage(t)
		for i, value := range []int{residentMegabytes, goroutineCount, descriptorCount} {
			gauges[i].samples = append(gauges[i].samples, value)
		}
		t.Logf("%7s: %9d changes, %4d MB, %4d goroutines, %3d descriptors and %3d sstables",
			time.Since(startTime).Round(time.Second), orders.changeCount, residentMegabytes, goroutineCount,
			descriptorCount, sstableCount)
	}
	actualRate := float64(orders.changeCount) / time.Since(startTime).Seconds()

	orders.expectFaults()
	require.Equal(t, len(orders.faultKeys), servers.SumSeries(t, process.address, "tallygate_gate_failed_records_total"))
	t.Logf("measured: %.0f changes a second for %s; %d cases and as many violations, all injected", actualRate,
		*soakDuration, len(orders.faultKeys))
	assert.Greater(t, actualRate, 0.99*soakChangesPerSecond, "the generator did not reach soakChangesPerSecond")
	for _, resource := range gauges {
		before, after := resource.getMedian(1), resource.getMedian(2)
		t.Logf("measured: %s: median %d in the second third, %d in the last; highest %d", resource.name, before, after,
			slices.Max(resource.samples))
		assert.LessOrEqual(t, after, before+before/10+resource.tolerance, "%s kept growing after the warm-up",
			resource.name)
	}
}
