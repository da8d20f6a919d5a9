// Package filecheck evaluates rules on local files, without Kafka or a database.
package filecheck

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"time"

	"tallygate/internal/change"
	"tallygate/internal/codec"
	"tallygate/internal/config"
	"tallygate/internal/event"
	"tallygate/internal/expr"
	"tallygate/internal/fileformat"
	"tallygate/internal/plan"
	"tallygate/stages"
	"tallygate/stages/dryrun"
	"tallygate/stages/filter"
)

const (
	// maxQueuedBytes is the size of the changes that are queued before the stages run.
	maxQueuedBytes        = 4 << 20
	envelopeOverheadBytes = 200
)

// Input is a file of one source's rows.
type Input struct {
	Source *config.Source
	Name   string
	io.Reader
}

type Result struct {
	RowCount int
	Cases    []*event.Case
	// DeadLetters has the rows and keys on which an expression failed, in stage order.
	DeadLetters []stages.DeadLetter
}

// SelectRules returns a copy of topology with only the rules that files of sources are sufficient for. skipped has
// the reason for each other rule that reads one of sources.
func SelectRules(topology *config.Topology, sources []*config.Source) (selected *config.Topology, skipped []error) {
	selected = topology.SelectRules(func(rule *config.Rule) bool {
		var reason error
		readsFile := false
		for _, side := range rule.Sides {
			hasFile := slices.Contains(sources, side.Source)
			readsFile = readsFile || hasFile
			switch {
			case !hasFile:
				reason = fmt.Errorf("rule %s also needs %s=FILE", rule.Name, side.Source.Name)
			case side.Projection.CallsLookup:
				reason = fmt.Errorf("rule %s needs a database for its lookups", rule.Name)
			case side.IsPerChange():
				reason = fmt.Errorf("rule %s has per: change on side %s, and a file has only rows", rule.Name, side.Name)
			}
		}
		if readsFile && reason != nil {
			skipped = append(skipped, reason)
		}
		return reason == nil
	})
	selected.Databases = nil // The files are complete, so no key is re-read.
	return selected, skipped
}

// CheckFiles applies all rows of inputs at one event time, and advances the watermarks past every grace period.
// topology must be a result of SelectRules.
func CheckFiles(ctx context.Context, topology *config.Topology, inputs []Input) (result Result, err error) {
	directory, err := os.MkdirTemp("", "tallygate-check-")
	if err != nil {
		return result, err
	}
	defer os.RemoveAll(directory)
	byStage := map[string][]stages.DeadLetter{}
	engine, err := dryrun.Open(topology, dryrun.Options{
		StateDirectory: directory, IsBulkLoad: true,
		OnCase:       func(c *event.Case) { result.Cases = append(result.Cases, c) },
		OnDeadLetter: func(stage string, d stages.DeadLetter) { byStage[stage] = append(byStage[stage], d) },
	})
	if err != nil {
		return result, err
	}
	defer func() { err = errors.Join(err, engine.Close()) }()
	engine.Now = engine.Now.Truncate(time.Second)
	for i, input := range inputs {
		rowCount, err := sendRows(ctx, engine, input, uint64(i+1))
		result.RowCount += rowCount
		if err != nil {
			return result, fmt.Errorf("%s: %w", input.Name, err)
		}
	}
	var maxGrace time.Duration
	for _, rule := range topology.Rules {
		maxGrace = max(maxGrace, rule.Grace.Duration)
	}
	err = engine.AdvanceWatermarks(ctx, func(*config.Source) int64 { return engine.Now.Add(maxGrace).UnixMicro() + 1 })
	result.DeadLetters = slices.Concat(byStage[filter.Name], byStage[plan.MapStage], byStage[plan.MatchStage])
	return result, err
}

// sendRows sends each row of input as an insert. Its version is (fileNumber, line), and its default ID likewise.
func sendRows(ctx context.Context, engine *dryrun.Engine, input Input, fileNumber uint64) (rowCount int, err error) {
	source := input.Source
	var sides []*config.Side
	for _, side := range config.Find(engine.Plan.Sources, source.Name).Sides {
		sides = append(sides, side.Side)
	}
	options := fileformat.NewOptions(source, sides)
	options.Format, options.RequiredColumns = "", append(options.RequiredColumns, source.RowID.GetUses().Columns...)
	envelope := change.Envelope{
		Op: change.Create, TargetSource: source.Name, TimeMicros: engine.Now.UnixMicro(), File: input.Name,
	}
	// An export of a topic can have several versions of a row. With the source's ID, the last line replaces the others.
	usesSourceID := source.HasOwnTopic() && source.RowID.IsSet() && !source.RowID.Usage.ReadsMeta
	decoder := codec.JSONDecoder{IsLenient: true}
	var scope expr.Scope
	queuedBytes := 0
	err = fileformat.ReadRows(input, options, func(line int, object []byte) (err error) {
		rowCount++
		envelope.Version, envelope.Offset, envelope.After = change.Version{fileNumber, uint64(line)}, uint64(line), object
		if usesSourceID {
			row, _ := decoder.Parse(object) // ReadRows yields only valid JSON.
			scope.Row = expr.NewDecodedRow(row)
			if envelope.ID, err = source.RowID.AppendKey(nil, &scope); err != nil {
				return fmt.Errorf("line %d: id: %w", line, err)
			}
		} else {
			prefix := append(strconv.AppendUint(make([]byte, 0, 12), fileNumber, 10), ':')
			envelope.ID = strconv.AppendInt(prefix, int64(line), 10)
		}
		engine.SendChange(&envelope)
		queuedBytes += len(object) + envelopeOverheadBytes
		if queuedBytes < maxQueuedBytes {
			return nil
		}
		queuedBytes = 0
		return engine.RunUntilIdle(ctx)
	})
	return rowCount, err
}
