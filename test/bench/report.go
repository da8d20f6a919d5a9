package main

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"slices"
	"text/tabwriter"

	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

// result is an entry of bin/bench.json. The goal is met if Ratio >= Goal.
type result struct {
	Path     string  `json:"path"`
	Workload string  `json:"workload"`
	Peer     string  `json:"peer"`
	Metric   string  `json:"metric"`
	Ratio    float64 `json:"ratio"`
	Goal     float64 `json:"goal"`
}

func (b *bench) printSamples(workload string, sides []*side) {
	b.reportCount++
	fmt.Printf("\n%s, %s: median (lowest-highest)\n", b.pathName, workload)
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "side\trounds\trecords\trecords/s\twall s\tCPU s\tbroker CPU s\tpeak MB")
	for _, s := range sides {
		formatCell := func(precision int, getValue func(sample) float64) string {
			return formatMedianAndRange(precision, listSortedValues(s.samples, getValue))
		}
		fmt.Fprintf(table, "%s\t%d\t%.0f\t%s\t%s\t%s\t%s\t%s\n", s.name, len(s.samples), s.samples[0].recordCount,
			formatCell(0, func(s sample) float64 { return s.recordCount / s.wallSeconds }),
			formatCell(2, func(s sample) float64 { return s.wallSeconds }),
			formatCell(2, func(s sample) float64 { return s.cpuSeconds }),
			formatCell(2, func(s sample) float64 { return s.brokerCPUSeconds }),
			formatCell(0, func(s sample) float64 { return s.peakMB }))
	}
	_ = table.Flush()
}

func formatMedianAndRange(precision int, sorted []float64) string {
	return fmt.Sprintf("%.*f (%.*f-%.*f)",
		precision, getMedian(sorted), precision, sorted[0], precision, sorted[len(sorted)-1])
}

// recordGoals prints the cost ratios of each peer to the subject, and records the peer's goals.
func (b *bench) recordGoals(t servers.T, workload string, subjectSamples []sample, peers []*side) {
	for _, peer := range peers {
		getRatio := func(m metric) float64 { return m.getMedianCost(peer.samples) / m.getMedianCost(subjectSamples) }
		fmt.Printf("against %s, where above 1 is better: speed %.2f, CPU %.2f, memory %.2f\n",
			peer.name, getRatio(throughputMetric), getRatio(cpuMetric), getRatio(memoryMetric))
		for _, g := range peer.goals {
			b.recordResult(t, result{b.pathName, workload, peer.name, g.metric.name, getRatio(g.metric), g.minRatio})
		}
	}
}

func (m metric) getMedianCost(samples []sample) float64 {
	return getMedian(listSortedValues(samples, m.getCost))
}

// recordLimit records an absolute goal: the median cost of samples is at most maxCost. description replaces the name
// of the peer.
func (b *bench) recordLimit(
	t servers.T, workload string, samples []sample, m metric, maxCost float64, description string,
) {
	if samples != nil {
		b.recordResult(t, result{b.pathName, workload, description, m.name, maxCost / m.getMedianCost(samples), 1})
	}
}

// recordResult prints whether a goal is met, and adds it to bin/bench.json.
func (b *bench) recordResult(t servers.T, r result) {
	if math.IsInf(r.Ratio, 0) || math.IsNaN(r.Ratio) {
		fmt.Printf("  %s against %s: too small to measure\n", r.Metric, r.Peer)
		return
	}
	fmt.Printf("  %s against %s: %.2f, goal %g, %s\n", r.Metric, r.Peer, r.Ratio, r.Goal, r.formatStatus())
	b.results = append(b.results, r)
	b.writeResults(t)
}

func (r result) formatStatus() string {
	if r.Ratio >= r.Goal {
		return "met"
	}
	return "MISSED"
}

// printSummary prints a table of all results.
func (b *bench) printSummary() {
	if len(b.results) == 0 {
		return
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\npath\tworkload\tpeer\tmetric\tratio\tgoal\t")
	for _, r := range b.results {
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%.2f\t%g\t%s\n",
			r.Path, r.Workload, r.Peer, r.Metric, r.Ratio, r.Goal, r.formatStatus())
	}
	_ = table.Flush()
}

func (b *bench) writeResults(t servers.T) {
	text, err := json.MarshalIndent(append([]result{}, b.results...), "", "  ")
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(servers.ResolveRepositoryPath(t, "bin/bench.json"), append(text, '\n'), 0o644))
}

func listSortedValues(samples []sample, getValue func(sample) float64) []float64 {
	values := make([]float64, len(samples))
	for i, s := range samples {
		values[i] = getValue(s)
	}
	slices.Sort(values)
	return values
}

func getMedian(sorted []float64) float64 {
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}
