// Package command validates, authorizes and executes the API's operations that have side effects: case actions,
// silences, breaker resets, redrives, imports, stage and source controls, and publishing or backtesting a topology
// file. It reads the current state from package query.
package command

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"strings"
	"time"

	"golang.org/x/sync/semaphore"

	"tallygate/internal/apierror"
	"tallygate/internal/auth"
	"tallygate/internal/editor"
	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/query"
	"tallygate/internal/topics"
)

// Size limits of user-supplied text.
const (
	maxNameBytes = 200
	maxTextBytes = 4000
)

// Service executes commands on behalf of the principal in each call's context. It is safe for concurrent use.
type Service struct {
	Editor *editor.Editor

	store  *query.Store
	client *topics.Client
	// dataDirectory holds the temporary copy of an upload during its import.
	dataDirectory string
	// backtestLock allows one file backtest at a time, because the process may have other roles.
	backtestLock *semaphore.Weighted
	// quarantineLock prevents concurrent requests from redriving the same quarantined record.
	quarantineLock *semaphore.Weighted
}

// NewService returns a service that reads from store, whose Plans must not be replaced afterwards. If store has no
// client, only TestReceiver may be called.
func NewService(store *query.Store, dataDirectory string) *Service {
	return &Service{
		Editor: editor.New(store.Client(), store.Plans, dataDirectory),
		store:  store, client: store.Client(), dataDirectory: dataDirectory,
		backtestLock: semaphore.NewWeighted(1), quarantineLock: semaphore.NewWeighted(1),
	}
}

// AuditInfo has the actor and the reason that are recorded with a command. Both are required.
type AuditInfo struct {
	Actor  string `json:"by"`
	Reason string `json:"reason"`
}

func (a AuditInfo) validate() error {
	return cmp.Or(requireText("by", a.Actor, maxNameBytes), requireText("the reason", a.Reason, maxTextBytes))
}

// requireText returns ErrInvalid if text is blank or longer than maxBytes. fieldName identifies it in the error.
func requireText(fieldName, text string, maxBytes int) error {
	switch {
	case strings.TrimSpace(text) == "":
		return apierror.NewInvalid("%s is missing", fieldName)
	case len(text) > maxBytes:
		return apierror.NewInvalid("%s has %d bytes; the maximum is %d", fieldName, len(text), maxBytes)
	}
	return nil
}

// checkExpectedCount returns ErrConflict if expected is not nil and differs from actual.
func checkExpectedCount(itemsName string, actual int, expected *int) error {
	if expected != nil && *expected != actual {
		return apierror.NewConflict(
			"the count of %s is %d, not the expected %d; nothing was changed", itemsName, actual, *expected)
	}
	return nil
}

// produceRecords appends records to the first partition of topic, which it creates if necessary.
func (s *Service) produceRecords(ctx context.Context, topic kafka.Topic, records ...kafka.Record) error {
	if err := s.client.EnsureTopics(ctx, topic); err != nil {
		return err
	}
	return s.client.Produce(ctx, kafka.Outbox{topic.Partition(0): records})
}

func newRecord(key string, value event.Record) kafka.Record {
	return kafka.Record{Key: []byte(key), Value: event.Marshal(value)}
}

func generateID() string {
	var id [8]byte
	_, _ = rand.Read(id[:]) // crypto/rand.Read never returns an error.
	return hex.EncodeToString(id[:])
}

// RevokeSession invalidates session at every console. It also deletes the revocations of expired sessions.
func (s *Service) RevokeSession(ctx context.Context, session auth.Session) error {
	const maxClockSkew = time.Hour
	revocations, err := s.store.ListRevokedSessions(ctx)
	if err != nil {
		return err
	}
	entries := map[string]any{query.RevokedSessionPrefix + session.ID: session.Expiry.UTC()}
	for id, expiry := range revocations {
		if time.Since(expiry.Value) > maxClockSkew {
			entries[query.RevokedSessionPrefix+id] = nil
		}
	}
	return s.putStatusEntries(ctx, entries)
}

// SetAuthenticationRequired sets the result of query.Store.RequiresAuthentication for every process.
func (s *Service) SetAuthenticationRequired(ctx context.Context, isRequired bool) error {
	wasRequired, err := s.store.RequiresAuthentication(ctx)
	if err != nil || wasRequired == isRequired {
		return err
	}
	entries := map[string]any{query.AuthenticationKey: nil}
	if isRequired {
		entries[query.AuthenticationKey] = true
	}
	return s.putStatusEntries(ctx, entries)
}

// putStatusEntries writes entries to the status topic. A nil value deletes its key.
func (s *Service) putStatusEntries(ctx context.Context, entries map[string]any) error {
	catalog, outbox := s.client.Topics, kafka.Outbox{}
	for key, value := range entries {
		if err := catalog.PutStatus(outbox, key, value); err != nil {
			return err
		}
	}
	return s.produceRecords(ctx, catalog.Status, outbox[catalog.Status.Partition(0)]...)
}
