package trace

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"tallygate/ingest/connectors"
	"tallygate/internal/change"
	"tallygate/internal/expr"
	"tallygate/internal/plan"
	"tallygate/internal/redact"
	"tallygate/stages/dryrun"
	"tallygate/stages/filter"
	"tallygate/stages/frame"
)

// maxDecisions limits the pairs of change and side that a trace shows.
const maxDecisions = 4 * maxChangesPerKey

// errLookupDisabled prevents a database query for each record that the search matches.
var errLookupDisabled = errors.New("lookups are disabled during the search")

// changeTracer adds the source, filter and map events of the changes that the search finds.
type changeTracer struct {
	*tracer
	scope expr.Scope
	// pendingLogs has the log() calls since the previous decision. Only Kind and Text are set.
	pendingLogs []Event
	// These deduplicate redelivered changes. Their keys have the ID of the source and of the side respectively.
	seenChanges, seenDecisions map[changeID]bool
	passedChanges              map[*plan.Rule][]passedChange
}

type changeID struct {
	ownerID         uint32
	rowID, position string
	op              change.Op
}

// passedChange is an input of the map stage. baseEvent has the fields that its events share.
type passedChange struct {
	frame.Entry
	sideIndex int
	baseEvent Event
}

func (t *tracer) traceChanges(ctx context.Context) error {
	c := &changeTracer{
		tracer: t, seenChanges: map[changeID]bool{}, seenDecisions: map[changeID]bool{},
		passedChanges: map[*plan.Rule][]passedChange{},
	}
	c.scope.Lookup = func(string, []expr.Value) (expr.Row, error) { return nil, errLookupDisabled }
	err := t.searchSources(ctx, dryrun.NewFilterEngine(t.plan, dryrun.Observer{
		OnLog: func(label string, value expr.Value) {
			c.pendingLogs = append(c.pendingLogs, Event{}.withLog(label, value))
		},
		OnDecision: func(decision filter.Decision) {
			if t.isTraced(decision.Side.Rule) && c.selectDecision(decision) {
				c.addDecisionEvents(decision)
			}
			c.pendingLogs = nil
		},
	}))
	for _, rule := range t.plan.Rules {
		if err == nil && len(c.passedChanges[rule]) > 0 {
			err = t.mapChanges(ctx, rule, c.passedChanges[rule])
		}
	}
	return err
}

// selectDecision reports whether decision is new, and is about a traced row or the requested key. If so, it adds the
// row to c.rowIDs; and the row's keys to c.keys, if the request names the row.
func (c *changeTracer) selectDecision(decision filter.Decision) bool {
	var keys []string
	c.scope.Old, c.scope.Meta = decision.Change.Before, decision.Meta
	for _, image := range []expr.Row{decision.Change.After, decision.Change.Before} {
		if image == nil {
			continue
		}
		c.scope.Row = image
		if key, err := decision.Side.Key.AppendKey(nil, &c.scope); err == nil {
			keys = append(keys, string(key))
		}
	}
	id := changeID{decision.Side.ID, string(decision.Change.ID), string(decision.Change.Position), decision.Change.Op}
	isRequestedRow := c.isRequestedRow(id.rowID)
	isMapped := func(row mappedRow) bool { return row.side == decision.Side && string(row.RowID) == id.rowID }
	isRelevant := isRequestedRow || slices.Contains(keys, c.Key) || slices.ContainsFunc(c.mappedRows, isMapped)
	if !isRelevant || c.seenDecisions[id] {
		return false
	}
	if len(c.seenDecisions) == maxDecisions {
		c.addNote("there are more changes than a trace shows")
		return false
	}
	c.seenDecisions[id], c.rowIDs[id.rowID] = true, true
	if isRequestedRow {
		for _, key := range keys {
			c.keys[key] = true
		}
	}
	return true
}

// isRequestedRow reports whether Request.Key is rowID or its primary key.
func (t *tracer) isRequestedRow(rowID string) bool {
	return rowID == t.Key || strings.HasSuffix(rowID, "/"+string(change.AppendIDPart(nil, t.Key)))
}

// projectRow returns row as Event.Data. Only an admin gets columns other than readColumns.
func (t *tracer) projectRow(row expr.Row, readColumns redact.Columns) any {
	if row == nil {
		return nil
	}
	if t.isAdmin {
		readColumns = row.ListFieldNames()
	} else if slices.ContainsFunc(row.ListFieldNames(), func(name string) bool { return !readColumns.Contains(name) }) {
		t.addNote("columns that no rule reads are shown only to an admin")
	}
	return readColumns.ProjectRow(row)
}

func (c *changeTracer) addDecisionEvents(decision filter.Decision) {
	side, input := decision.Side, decision.Change
	base := Event{
		Time: toUTCTime(input.TimeMicros), Stage: "source", Source: side.Source.Name,
		Row: string(input.ID), Position: string(input.Position),
	}
	if id := (changeID{side.Source.ID, base.Row, base.Position, input.Op}); !c.seenChanges[id] {
		c.seenChanges[id] = true
		event := base.withText("change", fmt.Sprintf("%s of row %s", input.Op, input.ID))
		columns := redact.ListSourceColumns(side.Source.Source)
		event.Data = map[string]any{"before": c.projectRow(input.Before, columns), "after": c.projectRow(input.After, columns)}
		c.addEvent(event)
	}
	base.Stage, base.Rule, base.Side = "filter", side.Rule.Name, side.Name
	for _, log := range c.pendingLogs {
		c.addEvent(base.withText(log.Kind, log.Text))
	}
	c.addEvent(base.withText(describeDecision(decision)))
	if !decision.IsPassed() {
		return
	}
	base.Stage = "map"
	passed := passedChange{sideIndex: side.Index, baseEvent: base}
	_ = passed.Decode(decision.Entry.Append(nil)) // This is a deep copy, which cannot fail.
	// Only the after image is mapped. The before image of a side with per: change is the variable old.
	passed.Flags = frame.FlagLive
	if side.IsPerChange() {
		passed.Flags |= decision.Entry.Flags & frame.FlagHasBefore
	}
	c.passedChanges[side.Rule] = append(c.passedChanges[side.Rule], passed)
}

// mapChanges runs the map stage on changes of rule, and adds its lookups and logs. It adds no event for a failure,
// which is reported by the lookup's event or by the real dead letter.
func (t *tracer) mapChanges(ctx context.Context, rule *plan.Rule, changes []passedChange) (err error) {
	db := connectors.NewDatabaseClient(t.plan.Topology, nil)
	defer db.Close()
	var current *passedChange
	engine, err := t.openEngine(rule, dryrun.Options{
		Database: db,
		OnLog: func(label string, value expr.Value) {
			if current != nil {
				t.addEvent(current.baseEvent.withLog(label, value))
			}
		},
		OnLookup: func(call string, row expr.Row, err error) {
			event := current.baseEvent.withText("lookup", call+" finds this row now")
			event.Data = t.projectRow(row, redact.ListLookupColumns(rule.Sides[current.sideIndex].Side))
			if err != nil {
				event.Text = "now " + err.Error()
			}
			t.addEvent(event)
		},
		OnMappedRow: func(row *frame.Entry) {
			if t.isRequestedRow(current.baseEvent.Row) {
				t.keys[string(row.Key)] = true
			}
		},
	})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, engine.Close()) }()
	for i := 0; i < len(changes) && err == nil; i++ {
		current = &changes[i]
		current.ID = engine.Plan.Rules[0].Sides[current.sideIndex].ID
		engine.SendEntries(plan.MapStage, func(writer *frame.Writer) { writer.Write(current.RowID, &current.Entry) })
		err = engine.RunUntilIdle(ctx)
	}
	return err
}

// describeDecision returns Event.Kind and Event.Text.
func describeDecision(decision filter.Decision) (kind, text string) {
	side, row := decision.Side, cmp.Or(decision.Change.After, decision.Change.Before)
	switch purge := &side.Source.Purge; {
	case decision.Err != nil:
		return "failed", decision.Err.Error()
	case decision.IsPurged:
		return "filtered", "the delete is ignored, because " + purge.Source + " holds" + formatColumns(purge.GetUses(), row)
	case decision.IsPassed() && side.Filter.IsSet():
		return "passed", side.Filter.Source + " holds" + formatColumns(side.Filter.GetUses(), row)
	case decision.IsPassed():
		return "passed", "the side takes every row"
	case decision.Change.After == nil && !side.IsPerChange():
		text = "the row is gone"
	case side.Filter.IsSet() && (decision.Change.Op != change.Read || !side.IsPerChange()):
		text = side.Filter.Source + " does not hold" + formatColumns(side.Filter.GetUses(), row)
	default:
		return "filtered", "the side has per: change, which excludes snapshot rows"
	}
	if decision.Entry.HasFlag(frame.FlagHasBefore) && !side.IsPerChange() {
		return "passed", text + ", so it leaves the side"
	}
	return "filtered", text
}

// formatColumns returns the values of usage.Columns in parentheses, or "" if row has none of them.
func formatColumns(usage expr.Usage, row expr.Row) string {
	var values []string
	for _, column := range usage.Columns {
		if row != nil && row.GetField(column) != nil {
			values = append(values, column+" is "+expr.FormatValue(row.GetField(column)))
		}
	}
	if len(values) == 0 {
		return ""
	}
	return " (" + strings.Join(values, ", ") + ")"
}
