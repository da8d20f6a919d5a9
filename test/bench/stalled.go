package main

import (
	"fmt"

	"tallygate/test/servers"
)

// No file is imported for the side psp, so the rule's watermark never advances.
const stalledTopology = `
kafka: {brokers: [%s], prefix: %s}
sources: {pay: {topic: %spay0}, ledger: {topic: %[3]sledger0}, psp: {file: csv}}
rules:
  settled:
    sides: {pay: {key: row.order_no}, ledger: {key: row.order_no}, psp: {key: row.ref}}
    check: sum(pay.fen) / 100 == sum(ledger.yuan) && count(psp) == 1
`

// benchStalled prints the peak memory while the match stage buffers changes behind a stalled source.
func benchStalled(t servers.T, b *bench) {
	kafka, address := startBroker(t), servers.ReserveAddress(t)
	input := b.resizeWorkload(randomKeys, 5_000_000).loadTopics(t, kafka, b.seed)
	file := servers.WriteFile(t, "topology.yaml",
		fmt.Sprintf(stalledTopology, kafka.GetBootstrapServers(), newPrefix(t, kafka), input.prefix))
	p := servers.StartTallygate(t, "run", "filter", "map", "match", "-f", file, "--data", t.TempDir(), "--listen",
		address)
	fmt.Println("\nstalled\nwaiting changes  peak MB")
	for step := 1; step <= 5; step++ {
		bufferedCount := input.recordCount * step / 5
		p.WaitUntil(t, "changes to reach the match stage", func() bool {
			return servers.ReadStageCount(t, address, "match", "read") >= bufferedCount
		})
		_, peakMB := readResourceUsage(t, p)
		fmt.Printf("%15d  %7.0f\n", bufferedCount, peakMB)
	}
	b.reportCount++
}
