// Command bench measures Tallygate and its peers on real servers, by the method in docs/internals/performance.md.
// It reads /proc, so it requires Linux.
package main

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"tallygate/test/servers"
)

// benchmarkPath is a group of workloads that the -paths flag selects. roundCount is its default for -rounds.
type benchmarkPath struct {
	name       string
	run        func(t servers.T, b *bench)
	roundCount int
}

var (
	// defaultPaths is in descending order of importance.
	defaultPaths = []benchmarkPath{
		{"stages", benchStages, 5},
		{"mysql", benchMySQL, 5},
		{"capture", benchCapture, 5},
		{"gate", benchGate, 5},
		{"recovery", benchRecovery, 5},
		{"idle", benchIdle, 5},
		{"latency", benchLatency, 5},
		{"commands", benchCommands, 5},
		{"keys", benchKeys, 5},
	}
	allPaths = append([]benchmarkPath{
		{"scaling", benchScaling, 5},
		{"stalled", benchStalled, 1},
		{"gate-memory", benchGateMemory, 1},
		{"state", benchState, 1},
	}, defaultPaths...)
)

func main() {
	b := &bench{workloadPattern: regexp.MustCompile(""), sidePattern: regexp.MustCompile("")}
	var defaultNames []string
	for _, p := range defaultPaths {
		defaultNames = append(defaultNames, p.name)
	}
	pathNames := flag.String("paths", strings.Join(defaultNames, ","),
		"comma-separated paths to measure; also scaling, stalled, gate-memory and state")
	roundCount := flag.Int("rounds", 0,
		"measured rounds for each side (default: 5, and 1 for stalled, gate-memory and state)")
	flag.IntVar(&b.sizeFlag, "size", 0, "keys, rows or records in each input (default: depends on the path)")
	flag.Uint64Var(&b.seed, "seed", 1, "the seed of the generated input")
	flag.TextVar(b.workloadPattern, "workloads", b.workloadPattern, "run only the workloads that match this `pattern`")
	flag.TextVar(b.sidePattern, "sides", b.sidePattern, "run only the sides that match this `pattern`")
	flag.Parse()

	var selectedPaths []benchmarkPath
	for name := range strings.SplitSeq(*pathNames, ",") {
		i := slices.IndexFunc(allPaths, func(p benchmarkPath) bool { return p.name == name })
		if i < 0 {
			exitWithUsage("-paths: unknown path %q", name)
		}
		selectedPaths = append(selectedPaths, allPaths[i])
	}
	if *roundCount < 0 || b.sizeFlag < 0 || flag.NArg() > 0 {
		exitWithUsage("expected -rounds >= 0, -size >= 0 and no arguments; got %d, %d and %q",
			*roundCount, b.sizeFlag, flag.Args())
	}
	servers.Main(func(t servers.T) int {
		b.writeResults(t)
		for _, p := range selectedPaths {
			b.pathName, b.roundCount = p.name, cmp.Or(*roundCount, p.roundCount)
			startTime := time.Now()
			b.runIsolated(t, p.name, func(t servers.T) { p.run(t, b) })
			t.Logf("%s took %s", p.name, time.Since(startTime).Round(time.Second))
		}
		b.printSummary()
		if len(b.failedParts) > 0 {
			t.Errorf("failed: %s", strings.Join(b.failedParts, "; "))
		} else if b.reportCount == 0 {
			t.Errorf("no workload and side match -workloads and -sides")
			return 2
		}
		return 0
	})
}

func exitWithUsage(format string, args ...any) {
	fmt.Fprintf(os.Stderr, format+"\n", args...)
	flag.Usage()
	os.Exit(2)
}
