// Package query has the read models behind the API: materialized views of the cases, silences, breakers, dead
// letters and statistics in Kafka. It needs no local state and no running stage. Package command has the writes.
package query

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"tallygate/internal/apierror"
	"tallygate/internal/config"
	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/query/caseindex"
	"tallygate/internal/retry"
	"tallygate/internal/suggest"
	"tallygate/internal/topics"
	"tallygate/internal/varint"
	"tallygate/stages/deadletter"
)

// Store materializes each topic on first use, and catches up to the topic's end before it executes a query. It is
// safe for concurrent use.
type Store struct {
	// GetConfig returns the effective configuration. A process that reloads its configuration replaces this function
	// before the first query.
	GetConfig func() *config.Topology
	// Plans is nil if the store has no client.
	Plans *plan.Log

	client *topics.Client
	log    *slog.Logger

	// Each view has its own lock, so that a long scan of the cases never delays a breaker poll.
	caseIndex     *topics.View[caseindex.Index]
	silences      *topics.View[event.SilenceTable]
	breakers      *topics.View[event.BreakerTable]
	breakerHealth *topics.View[breakerHealth]
	history       *topics.View[historyIndex]
	verdictCounts *topics.View[verdictCounts]
	deadLetters   *topics.View[map[string]*deadletter.Index]
	unverifiable  *topics.View[unverifiableIndex]
	statusStore   *topics.View[*topics.Store]
	sessions      *topics.View[sessionState]
	// The gate's counts have two views, so that a scan of several months never delays a query of the last hour.
	recentGateCounts, longTermGateCounts *topics.View[gateCounts]
}

// NewStore returns a store with empty views. If client is nil, only ListNames and ListReceivers may be called.
func NewStore(topology *config.Topology, client *topics.Client, log *slog.Logger) *Store {
	s := &Store{
		GetConfig: func() *config.Topology { return topology }, client: client, log: log,

		caseIndex:          topics.NewView(caseindex.Index{}),
		silences:           topics.NewView(event.SilenceTable{}),
		breakers:           topics.NewView(event.BreakerTable{}),
		breakerHealth:      topics.NewView(breakerHealth{}),
		history:            topics.NewView(historyIndex{}),
		verdictCounts:      topics.NewView(verdictCounts{}),
		deadLetters:        topics.NewView(map[string]*deadletter.Index{}),
		unverifiable:       topics.NewView(newUnverifiableIndex()),
		recentGateCounts:   topics.NewView(gateCounts{}),
		longTermGateCounts: topics.NewView(gateCounts{}),
	}
	if client != nil {
		s.Plans = plan.NewLog(client, topology)
		s.statusStore = topics.NewView(client.NewStatusStore())
		s.sessions = topics.NewView(sessionState{statusStore: client.NewStatusStore()})
	}
	return s
}

func (s *Store) Client() *topics.Client { return s.client }

// RefreshPeriodically catches up the large views until ctx ends, so that no request has a long backlog to read.
func (s *Store) RefreshPeriodically(ctx context.Context) error {
	const interval = 5 * time.Second
	for isLoaded := false; ; {
		err := s.refreshViews(ctx)
		if err != nil && ctx.Err() == nil {
			s.log.Warn("cannot refresh the console's materialized views", "error", err)
		}
		if err == nil && !isLoaded {
			isLoaded = true
			s.log.Info("the console has read its topics")
		}
		if retry.WaitForTick(ctx, interval) != nil {
			return nil
		}
	}
}

func (s *Store) refreshViews(ctx context.Context) error {
	retentionStart := time.Now().Add(-s.client.Topics.GateCounts.Retention)
	ignoreCounts := func(time.Time, GateLabels, counts) {}
	err := errors.Join(
		s.withSessionState(ctx, func(*sessionState) {}),
		s.WithCaseIndex(ctx, func(*caseindex.Index) error { return nil }),
		s.withStatusStore(ctx, func(*topics.Store) error { return nil }),
		s.visitGateCounts(ctx, time.Now().Add(-24*time.Hour), ignoreCounts),
		s.visitDeliveries(ctx, nil, nil),
		s.visitDeadLetterIndexes(ctx, deadletter.RowStages, func(string, *deadletter.Index) {}),
		s.withVerdictCounts(ctx, retentionStart, func(*verdictCounts) {}),
		s.visitGateCounts(ctx, retentionStart, ignoreCounts),
	)
	if slices.ContainsFunc(s.GetConfig().Rules, func(rule *config.Rule) bool { return rule.Breaker != nil }) {
		err = errors.Join(err, s.withBreakerHealth(ctx, func(*breakerHealth) {}))
	}
	return err
}

func (s *Store) catchUp(
	ctx context.Context, topic kafka.Topic, since time.Time, cursor topics.Cursor, apply kafka.Visitor,
) error {
	err := s.client.CatchUp(ctx, topic, since, cursor, func(partition kafka.Partition, record *kafka.Record) error {
		return s.skipIfMalformed(partition, record, apply(partition, record))
	})
	if errors.Is(err, topics.ErrTruncated) {
		return fmt.Errorf("%w; restart the process", err)
	}
	return err
}

// skipIfMalformed logs decodeErr and returns nil, so that a malformed record does not hide those that follow. It
// returns the error for a record in a newer format, because skipping that would give a wrong result.
func (s *Store) skipIfMalformed(partition kafka.Partition, record *kafka.Record, decodeErr error) error {
	if decodeErr == nil || errors.Is(decodeErr, varint.ErrNewerFormat) {
		return decodeErr
	}
	s.log.Warn("skipping a malformed record", "partition", partition.String(), "offset", record.Offset, "error", decodeErr)
	return nil
}

// newDecodingVisitor returns a visitor that decodes each record as a T and passes it to apply. typeName identifies T
// in errors.
func newDecodingVisitor[T any, P interface {
	*T
	event.Record
}](typeName string, apply func(T)) kafka.Visitor {
	return func(_ kafka.Partition, record *kafka.Record) error {
		var value T
		err := event.Unmarshal(typeName, record.Value, P(&value))
		if err == nil {
			apply(value)
		}
		return err
	}
}

// fetchRecords visits the records of topic at locations, in order of partition and offset. Adjacent records share a
// fetch request.
func (s *Store) fetchRecords(
	ctx context.Context, topic kafka.Topic, locations []caseindex.RecordLocation, visit kafka.Visitor,
) (err error) {
	slices.SortFunc(locations, func(a, b caseindex.RecordLocation) int {
		return cmp.Or(cmp.Compare(a.Partition, b.Partition), cmp.Compare(a.Offset, b.Offset))
	})
	var fetched kafka.FetchResult
	for _, location := range slices.Compact(locations) {
		partition := topic.Partition(int(location.Partition))
		if fetched.Partition != partition || location.Offset >= fetched.NextOffset {
			if fetched, err = s.client.Fetch(ctx, partition, location.Offset); err != nil {
				return err
			}
		}
		i, found := slices.BinarySearchFunc(fetched.Records, location.Offset, func(r kafka.Record, offset int64) int {
			return cmp.Compare(r.Offset, offset)
		})
		if !found {
			return fmt.Errorf("%s no longer has the record at offset %d", partition, location.Offset)
		}
		if err := s.skipIfMalformed(partition, &fetched.Records[i], visit(partition, &fetched.Records[i])); err != nil {
			return err
		}
	}
	return nil
}

// Names lists the names in the configuration by which a client can filter.
type Names struct {
	Rules []string `json:"rules"`
	// Teams includes the teams that appear only in a rule.
	Teams []string `json:"teams"`
	// Topics has the gate's topic names and globs.
	Topics []string `json:"topics"`
}

// ListNames returns the names in the effective configuration. No field is nil.
func (s *Store) ListNames() Names {
	topology := s.GetConfig()
	names := Names{Rules: []string{}, Teams: append([]string{}, config.ListNames(topology.Teams)...), Topics: []string{}}
	for _, rule := range topology.Rules {
		names.Rules = append(names.Rules, rule.Name)
		if rule.Team != "" && !slices.Contains(names.Teams, rule.Team) {
			names.Teams = append(names.Teams, rule.Team)
		}
	}
	if topology.Gate != nil {
		names.Topics = append(names.Topics, config.ListNames(topology.Gate.Topics)...)
	}
	return names
}

// Receiver is the configuration of a receiver, without its secrets.
type Receiver struct {
	Name  string   `json:"name"`
	Kind  string   `json:"kind"`
	Teams []string `json:"teams"`
	// MinInterval is the minimum time between two requests.
	MinInterval      string `json:"gap"`
	GroupInterval    string `json:"group_every"`
	ReminderInterval string `json:"remind"`
}

func (s *Store) ListReceivers() (receivers []Receiver) {
	topology := s.GetConfig()
	for _, r := range topology.Receivers {
		teams := []string{}
		for _, team := range topology.Teams {
			if slices.Contains(team.Receivers, r.Name) {
				teams = append(teams, team.Name)
			}
		}
		receivers = append(receivers, Receiver{
			r.Name, r.Kind, teams, r.Limit.MinInterval.String(), r.GroupInterval.String(), r.RemindInterval.String(),
		})
	}
	return receivers
}

// validateName returns ErrInvalid if name is neither empty nor in knownNames, so that a typo in a filter is not
// mistaken for an empty result.
func validateName(kind, name string, knownNames []string) error {
	if name == "" || slices.Contains(knownNames, name) {
		return nil
	}
	return apierror.NewInvalid("there is no %s named %q%s", kind, name, suggest.FormatHint(name, knownNames))
}

func matchesFilter(filterValue, actual string) bool {
	return filterValue == "" || filterValue == actual
}
