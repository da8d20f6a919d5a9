// Package trace shows what every stage did with one key or row. The stages store no trace data: this package searches
// their topics, and repeats the processing of the matching records in a dryrun.Engine.
package trace

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"tallygate/internal/apierror"
	"tallygate/internal/auth"
	"tallygate/internal/config"
	"tallygate/internal/expr"
	"tallygate/internal/plan"
	"tallygate/internal/query"
	"tallygate/internal/suggest"
	"tallygate/internal/topics"
)

const (
	maxChangesPerKey = 300
	maxCasesPerKey   = 10
	maxKeysPerRow    = 10
)

// Event is one action of a stage.
type Event struct {
	Time time.Time `json:"time"`
	// Stage is source, filter, map, match or alert.
	Stage    string `json:"stage"`
	Kind     string `json:"kind"`
	Text     string `json:"text"`
	Rule     string `json:"rule,omitempty"`
	Side     string `json:"side,omitempty"`
	Source   string `json:"source,omitempty"`
	Row      string `json:"row,omitempty"`
	Position string `json:"position,omitempty"`
	Key      string `json:"key,omitempty"`
	Case     string `json:"case,omitempty"`
	Data     any    `json:"data,omitempty"`
}

func (e Event) withText(kind, text string) Event {
	e.Kind, e.Text = kind, text
	return e
}

func (e Event) withLog(label string, value expr.Value) Event {
	return e.withText("log", label+": "+expr.FormatValue(value))
}

// stepOrder has the stages in processing order. The map stage's output kinds follow its lookups and logs.
var stepOrder = []string{"source", "filter", "map", "mapped", "withdrawn", "match", "alert"}

const firstPerKeyStep = 5

func (e Event) getStepIndex() int {
	if e.Kind == "mapped" || e.Kind == "withdrawn" {
		return slices.Index(stepOrder, e.Kind)
	}
	return slices.Index(stepOrder, e.Stage)
}

// compareEvents orders by time. Within one time, each change's events are adjacent, and precede those about keys.
func compareEvents(a, b Event) int {
	stepA, stepB := a.getStepIndex(), b.getStepIndex()
	return cmp.Or(a.Time.Compare(b.Time), stepA/firstPerKeyStep-stepB/firstPerKeyStep,
		cmp.Compare(a.Position, b.Position), cmp.Compare(a.Row, b.Row), stepA-stepB)
}

// Trace has the events of Key in time order.
type Trace struct {
	Key    string  `json:"key"`
	Events []Event `json:"events"`
	// Notes give the reasons why Events may be incomplete.
	Notes []string `json:"notes"`
}

type Request struct {
	// Key is a rule's key, a row's primary key, or a row ID.
	Key string
	// Rule is empty for all rules.
	Rule string
	// Since, unless zero, selects a search of all changes from that time on, with no record budget.
	Since time.Time
}

// tracer is the state of one request. It is not safe for concurrent use.
type tracer struct {
	Request
	store   *query.Store
	client  *topics.Client
	plan    *plan.Plan
	isAdmin bool
	budget  searchBudget

	events []Event
	notes  []string
	// keys and rowIDs are the sets of traced keys and rows.
	keys, rowIDs map[string]bool
	// mappedRows has the entries of the mapped topic for keys, and histories has their other data.
	mappedRows []mappedRow
	histories  map[string]*keyHistory
}

func newTracer(ctx context.Context, store *query.Store, request Request) (*tracer, error) {
	p, err := store.FetchPublishedPlan(ctx)
	if err != nil {
		return nil, err
	}
	return &tracer{
		Request: request, store: store, client: store.Client().WithTopics(p.Topics), plan: p,
		isAdmin: auth.FromContext(ctx).Role == auth.Admin, budget: defaultSearchBudget, events: []Event{}, notes: []string{},
		keys: map[string]bool{request.Key: true}, rowIDs: map[string]bool{}, histories: map[string]*keyHistory{},
	}, nil
}

// BuildTrace returns the trace of request under the latest plan.
func BuildTrace(ctx context.Context, store *query.Store, request Request) (*Trace, error) {
	request.Key = strings.TrimSpace(request.Key)
	if request.Key == "" || len(request.Key) > expr.MaxKeyBytes {
		return nil, apierror.NewInvalid("key has %d bytes; expected 1 to %d", len(request.Key), expr.MaxKeyBytes)
	}
	t, err := newTracer(ctx, store, request)
	if err != nil {
		return nil, err
	}
	if ruleNames := config.ListNames(t.plan.Topology.Rules); t.Rule != "" && !slices.Contains(ruleNames, t.Rule) {
		return nil, apierror.NewNotFound("there is no rule %q%s", t.Rule, suggest.FormatHint(t.Rule, ruleNames))
	}
	if err := t.readMappedRows(ctx, t.Key); err != nil {
		return nil, err
	}
	if err := t.traceChanges(ctx); err != nil {
		return nil, err
	}
	if len(t.mappedRows) == 0 && t.getHistory(t.Key).isExpired {
		t.addNote("Kafka has deleted the start of the mapped topic, so rows that have not changed since are not shown")
	}
	if err := t.readUnverifiableKeys(ctx); err != nil {
		return nil, err
	}
	for i, key := range slices.Sorted(maps.Keys(t.keys)) {
		if i == maxKeysPerRow {
			t.addNote("the row has had more than %d keys, and only %[1]d are traced", maxKeysPerRow)
			break
		}
		if key != t.Key {
			err = errors.Join(err, t.readMappedRows(ctx, key))
		}
		err = errors.Join(err, t.recomputeVerdicts(ctx, key), t.readCases(ctx, key))
	}
	if err := errors.Join(err, t.readRetries(ctx), t.readDeadLetters(ctx)); err != nil {
		return nil, err
	}
	slices.SortStableFunc(t.events, compareEvents)
	return &Trace{t.Key, t.events, t.notes}, nil
}

func (t *tracer) addEvent(event Event) { t.events = append(t.events, event) }

// addNote ignores a duplicate.
func (t *tracer) addNote(format string, args ...any) {
	if note := fmt.Sprintf(format, args...); !slices.Contains(t.notes, note) {
		t.notes = append(t.notes, note)
	}
}

// isTraced reports whether rule is a live revision that the request selects.
func (t *tracer) isTraced(rule *plan.Rule) bool {
	live := t.plan.FindLiveRevision(rule.Name)
	return live != nil && live.ID == rule.ID && (t.Rule == "" || t.Rule == rule.Name)
}

// findSide returns the side with sideID in any revision of the plan, or nil.
func (t *tracer) findSide(sideID uint32) *plan.Side {
	for _, rule := range t.plan.Rules {
		if i := slices.IndexFunc(rule.Sides, func(side *plan.Side) bool { return side.ID == sideID }); i >= 0 {
			return rule.Sides[i]
		}
	}
	return nil
}

// findTracedSide is findSide for the rules that pass isTraced.
func (t *tracer) findTracedSide(sideID uint32) *plan.Side {
	if side := t.findSide(sideID); side != nil && t.isTraced(side.Rule) {
		return side
	}
	return nil
}

func toUTCTime(timeMicros int64) time.Time { return time.UnixMicro(timeMicros).UTC() }
