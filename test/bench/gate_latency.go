package main

import (
	"fmt"
	"slices"
	"time"

	"tallygate/test/servers"
)

// maxAddedLatency is the goal for the latency that the gate adds to the 99th percentile.
const maxAddedLatency = time.Millisecond

// compareLatency runs the paced load on both endpoints, and also prints their latency percentiles.
func (j gateJob) compareLatency(t servers.T, b *bench, workload string, gate, direct func() endpoint) {
	latenciesBySide := map[string][][]time.Duration{}
	newPacedSide := func(name string, getEndpoint func() endpoint) side {
		return side{name: name, runRound: func(t servers.T) sample {
			return j.measureLoad(t, getEndpoint(), func(load *usageLoad) {
				latenciesBySide[name] = append(latenciesBySide[name], load.sendPaced(t, j.recordCount))
			})
		}}
	}
	sides := []side{newPacedSide(tallygateName, gate), newPacedSide("direct", direct)}
	b.compareSides(t, workload, sides[0], sides[1:]...)

	p99 := map[string]float64{}
	for _, s := range sides {
		name := s.name
		if latenciesBySide[name] == nil {
			continue
		}
		fmt.Printf("%-20s", name)
		for _, percent := range []int{50, 99} {
			var percentileMillis []float64
			for _, latencies := range latenciesBySide[name] {
				percentileMillis = append(percentileMillis, latencies[len(latencies)*percent/100].Seconds()*1000)
			}
			slices.Sort(percentileMillis)
			p99[name] = getMedian(percentileMillis)
			fmt.Printf("  p%d %s ms", percent, formatMedianAndRange(2, percentileMillis))
		}
		fmt.Println()
	}
	if gateMillis, direct := p99[tallygateName], p99["direct"]; gateMillis > 0 && direct > 0 {
		limitMillis := direct + maxAddedLatency.Seconds()*1000
		b.recordResult(t, result{b.pathName, workload, "direct plus 1 ms", "p99 latency", limitMillis / gateMillis, 1})
	}
}
