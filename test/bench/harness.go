package main

import (
	"cmp"
	"fmt"
	"regexp"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"tallygate/test/servers"
)

// bench holds the flags and the results of one run of the program.
type bench struct {
	roundCount, sizeFlag         int
	seed                         uint64
	workloadPattern, sidePattern *regexp.Regexp

	pathName    string
	reportCount int
	results     []result
	failedParts []string
}

// getSize returns the -size flag, or defaultSize if it is not set.
func (b *bench) getSize(defaultSize int) int { return cmp.Or(b.sizeFlag, defaultSize) }

// runIsolated calls run in a scope of its own. A failure or a panic is recorded under name, and the program continues.
func (b *bench) runIsolated(t servers.T, name string, run func(t servers.T)) {
	servers.RunInScope(t, func(t servers.T) {
		panics := make(chan string, 1)
		go func() {
			defer close(panics)
			defer func() {
				if cause := recover(); cause != nil {
					panics <- fmt.Sprintf("%v\n%s", cause, debug.Stack())
				}
			}()
			run(nonFatalT{t})
		}()
		if panicMessage := <-panics; panicMessage != "" {
			t.Errorf("%s", panicMessage)
		}
		isRecorded := slices.ContainsFunc(b.failedParts, func(part string) bool {
			return strings.HasPrefix(part, name)
		})
		if t.Failed() && !isRecorded {
			b.failedParts = append(b.failedParts, name)
		}
	})
}

// nonFatalT makes FailNow end the goroutine instead of the process.
type nonFatalT struct{ servers.T }

func (nonFatalT) FailNow() { runtime.Goexit() }

// runWorkload calls runIsolated if name matches -workloads.
func (b *bench) runWorkload(t servers.T, name string, run func(t servers.T)) {
	if b.workloadPattern.MatchString(name) {
		b.runIsolated(t, b.pathName+", "+name, run)
	}
}

const tallygateName = "Tallygate"

// side is Tallygate or a peer.
type side struct {
	name string
	// runRound runs the workload once, and fails if the output is incorrect. Whatever it starts on t is stopped before
	// the next round.
	runRound func(t servers.T) sample
	// warmUp, if set, runs once before the rounds, to warm up a JVM or for setup.
	warmUp  func(t servers.T)
	samples []sample
	// goals are Tallygate's targets relative to this peer.
	goals []goal
}

// goal is the minimum ratio of a peer's cost to Tallygate's in one metric.
type goal struct {
	metric   metric
	minRatio float64
}

// metric is a quantity derived from a sample.
type metric struct {
	name string
	// getCost returns the quantity in a form for which lower is better.
	getCost func(sample) float64
}

var (
	throughputMetric = metric{"records a second", func(s sample) float64 { return s.wallSeconds / s.recordCount }}
	cpuMetric        = metric{"CPU per record", func(s sample) float64 { return s.cpuSeconds / s.recordCount }}
	wallTimeMetric   = metric{"seconds", func(s sample) float64 { return s.wallSeconds }}
	coreShareMetric  = metric{"share of a core", func(s sample) float64 { return s.cpuSeconds / s.wallSeconds }}
	memoryMetric     = metric{"peak memory", func(s sample) float64 { return s.peakMB }}
)

// measureSides interleaves the rounds of the candidates that match -sides, and prints their statistics.
func (b *bench) measureSides(t servers.T, workload string, candidates ...side) (sides []*side) {
	for _, s := range candidates {
		if b.sidePattern.MatchString(s.name) {
			sides = append(sides, &s)
			if s.warmUp != nil {
				servers.RunInScope(t, s.warmUp)
			}
		}
	}
	if len(sides) == 0 {
		return nil
	}
	runOrder := slices.Clone(sides)
	for round := range b.roundCount {
		for _, s := range runOrder {
			servers.RunInScope(t, func(t servers.T) {
				s.samples = append(s.samples, s.runRound(t))
				t.Logf("%s %s, %s, round %d of %d: %s took %.2f s",
					time.Now().Format(time.TimeOnly), b.pathName, workload, round+1, b.roundCount,
					s.name, s.samples[round].wallSeconds)
			})
		}
		slices.Reverse(runOrder) // Alternate the order, to cancel ordering effects.
	}
	b.printSamples(workload, sides)
	return sides
}

// compareSides measures subject and peers, and records the goals. It returns the samples of subject, or nil if -sides
// excludes it.
func (b *bench) compareSides(t servers.T, workload string, subject side, peers ...side) []sample {
	sides := b.measureSides(t, workload, append([]side{subject}, peers...)...)
	if len(sides) == 0 || sides[0].name != subject.name {
		return nil
	}
	b.recordGoals(t, workload, sides[0].samples, sides[1:])
	return sides[0].samples
}

// asWarmUp adapts runRound to side.warmUp by discarding its sample.
func asWarmUp(runRound func(servers.T) sample) func(servers.T) {
	return func(t servers.T) { runRound(t) }
}
