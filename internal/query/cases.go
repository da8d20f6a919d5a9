package query

import (
	"context"
	"maps"
	"math"
	"slices"
	"time"

	"tallygate/internal/apierror"
	"tallygate/internal/decimal"
	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/query/caseindex"
	"tallygate/internal/topics"
	"tallygate/stages/deadletter"
)

// WithCaseIndex catches up on the cases and actions topics, and calls use with exclusive access to the index.
func (s *Store) WithCaseIndex(ctx context.Context, use func(*caseindex.Index) error) error {
	return s.caseIndex.WithLock(ctx, func(index *caseindex.Index, cursor topics.Cursor) error {
		var decoder caseindex.SummaryDecoder
		addCase := func(partition kafka.Partition, record *kafka.Record) error {
			c, err := decoder.Decode(record.Value)
			if err == nil {
				index.AddCase(c, caseindex.RecordLocation{Partition: partition.Index, Offset: record.Offset})
			}
			return err
		}
		if err := s.catchUp(ctx, s.client.Topics.Cases, time.Time{}, cursor, addCase); err != nil {
			return err
		}
		addAction := newDecodingVisitor("an action", index.AddAction)
		if err := s.catchUp(ctx, s.client.Topics.Actions, time.Time{}, cursor, addAction); err != nil {
			return err
		}
		index.SetTeams(s.GetConfig().Rules)
		return use(index)
	})
}

func (s *Store) visitCaseSummaries(ctx context.Context, filter caseindex.Filter, visit func(*caseindex.Summary)) error {
	return s.WithCaseIndex(ctx, func(index *caseindex.Index) error {
		index.VisitSummaries(filter, visit)
		return nil
	})
}

// GetCasePage returns one page of the summaries of the cases that match filter. A summary is a case without its
// check failures and sides.
func (s *Store) GetCasePage(
	ctx context.Context, filter caseindex.Filter, order string, offset, limit int,
) (page caseindex.Page, err error) {
	err = s.WithCaseIndex(ctx, func(index *caseindex.Index) error {
		if page = index.GetPage(filter, order, offset, limit); page.TotalCount == 0 {
			return s.ValidateFilterNames(index, filter)
		}
		return nil
	})
	return page, err
}

// ListCaseSummaries returns the summaries of all cases that match filter, oldest first. A large result needs
// OpenSummaryReader.
func (s *Store) ListCaseSummaries(ctx context.Context, filter caseindex.Filter) ([]*caseindex.CaseView, error) {
	page, err := s.GetCasePage(ctx, filter, caseindex.OrderOldest, 0, math.MaxInt)
	return page.Items, err
}

// CaseReader returns the next batch of a result set, or an empty batch at its end.
type CaseReader func(context.Context) ([]*caseindex.CaseView, error)

// OpenSummaryReader returns a reader of the summaries of the cases that match filter. It holds no lock between
// batches, so a slow client blocks no other request.
func (s *Store) OpenSummaryReader(filter caseindex.Filter, order string) CaseReader {
	const batchSize = 1000
	var cursor *caseindex.Cursor
	return func(ctx context.Context) (batch []*caseindex.CaseView, err error) {
		if cursor != nil {
			err = s.caseIndex.WithLock(ctx, func(*caseindex.Index, topics.Cursor) error {
				batch = cursor.ReadBatch(batchSize)
				return nil
			})
			return batch, err
		}
		err = s.WithCaseIndex(ctx, func(index *caseindex.Index) error {
			cursor = index.OpenCursor(filter, order)
			if batch = cursor.ReadBatch(batchSize); len(batch) == 0 {
				return s.ValidateFilterNames(index, filter)
			}
			return nil
		})
		return batch, err
	}
}

// OpenCaseReader is like OpenSummaryReader, but includes each case's check failures and sides.
func (s *Store) OpenCaseReader(filter caseindex.Filter, order string) CaseReader {
	readSummaries := s.OpenSummaryReader(filter, order)
	return func(ctx context.Context) ([]*caseindex.CaseView, error) {
		batch, err := readSummaries(ctx)
		if err != nil {
			return nil, err
		}
		return batch, s.loadCaseDetails(ctx, batch...)
	}
}

// loadCaseDetails fetches the check failures and sides of summaries, which the index does not store.
func (s *Store) loadCaseDetails(ctx context.Context, summaries ...*caseindex.CaseView) error {
	byLocation := map[caseindex.RecordLocation]*caseindex.CaseView{}
	for _, c := range summaries {
		byLocation[c.Location] = c
	}
	addDetails := func(partition kafka.Partition, record *kafka.Record) error {
		stored, err := event.DecodeCase(record.Value)
		if err != nil {
			return err
		}
		c := byLocation[caseindex.RecordLocation{Partition: partition.Index, Offset: record.Offset}]
		c.Failures, c.Sides = stored.Failures, stored.Sides
		if c.State != event.CaseResolved {
			c.LatestFailures = stored.LatestFailures
		}
		return nil
	}
	return s.fetchRecords(ctx, s.client.Topics.Cases, slices.Collect(maps.Keys(byLocation)), addDetails)
}

// ValidateFilterNames returns ErrInvalid if filter.Rule or filter.Team is in neither the configuration nor any case
// of index.
func (s *Store) ValidateFilterNames(index *caseindex.Index, filter caseindex.Filter) error {
	hasCases := func(filter caseindex.Filter) bool {
		filter.States = event.CaseStates
		return index.GetPage(filter, caseindex.OrderOldest, 0, 0).TotalCount > 0
	}
	names := s.ListNames()
	if err := validateName("rule", filter.Rule, names.Rules); err != nil && !hasCases(caseindex.Filter{Rule: filter.Rule}) {
		return err
	}
	if err := validateName("team", filter.Team, names.Teams); err != nil && !hasCases(caseindex.Filter{Team: filter.Team}) {
		return err
	}
	return nil
}

// FindCase returns the summary of the case with id, or ErrNotFound.
func FindCase(index *caseindex.Index, id string) (*caseindex.CaseView, error) {
	if c := index.GetCase(id); c != nil {
		return c, nil
	}
	return nil, apierror.NewNotFound("there is no case %q; `tallygate cases list --state all` shows their ids", id)
}

func (s *Store) GetCaseSummary(ctx context.Context, id string) (c *caseindex.CaseView, err error) {
	err = s.WithCaseIndex(ctx, func(index *caseindex.Index) error {
		c, err = FindCase(index, id)
		return err
	})
	return c, err
}

// GetCase returns the case with id, including its check failures, sides, delivery history and the number of its
// rule's keyless dead letters.
func (s *Store) GetCase(ctx context.Context, id string) (*caseindex.CaseView, error) {
	c, err := s.GetCaseSummary(ctx, id)
	if err == nil {
		err = s.loadCaseDetails(ctx, c)
	}
	if err == nil {
		c.Deliveries, err = s.listCaseDeliveries(ctx, id)
	}
	if err != nil || c.State == event.CaseResolved {
		return c, err
	}
	return c, s.visitDeadLetterIndexes(ctx, deadletter.RowStages, func(_ string, index *deadletter.Index) {
		c.KeylessDeadLetterCount += index.CountKeyless(c.Rule)
	})
}

// CaseRevision has the fields of a case that the precondition of an action refers to.
type CaseRevision struct {
	ID       string `json:"id"`
	Rule     string `json:"rule"`
	Key      string `json:"key"`
	State    string `json:"state"`
	Revision int64  `json:"revision"`
	// Difference is the current difference, not the one with which the case opened.
	Difference decimal.Number `json:"difference"`
}

func NewCaseRevision(c *caseindex.CaseView) CaseRevision {
	return CaseRevision{c.ID, c.Rule, c.Key, c.State, c.Revision, c.GetCurrentDifference()}
}

// ListCaseRevisions returns the current revisions of the cases that match filter, oldest case first.
func (s *Store) ListCaseRevisions(ctx context.Context, filter caseindex.Filter) ([]CaseRevision, error) {
	var revisions []CaseRevision
	readSummaries := s.OpenSummaryReader(filter, caseindex.OrderOldest)
	for {
		batch, err := readSummaries(ctx)
		if len(batch) == 0 {
			return revisions, err
		}
		for _, c := range batch {
			revisions = append(revisions, NewCaseRevision(c))
		}
	}
}
