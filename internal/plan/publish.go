package plan

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"time"

	"tallygate/internal/config"
	"tallygate/internal/kafka"
)

// Version is a published topology.
type Version struct {
	Number int       `json:"number"`
	Author string    `json:"author"`
	Time   time.Time `json:"time"`
	// Origin is one of the Origin constants.
	Origin string `json:"how"`
	// Text is the canonical YAML that processes parse, with secrets redacted.
	Text string `json:"text,omitempty"`
	// SourceText is the author's YAML with its layout and comments, also redacted. It is only displayed.
	SourceText string `json:"written,omitempty"`
}

// NewUnpublishedVersion returns a Version that has only Text and SourceText set.
func NewUnpublishedVersion(topology *config.Topology) (v Version, err error) {
	if v.Text, err = topology.MarshalRedacted(); err == nil {
		v.SourceText, err = topology.GetRedactedSource()
	}
	return v, err
}

// The commands that publish a Version.
const (
	OriginRun      = "run"
	OriginApply    = "apply"
	OriginConsole  = "console"
	OriginRollback = "rollback"
	OriginRevert   = "revert"
	OriginReplay   = "replay"
)

var (
	// ErrVersionConflict means that a concurrent writer published the same generation or version first.
	ErrVersionConflict = errors.New("another change was published first")
	// ErrNoPlan means that the plans topic is empty.
	ErrNoPlan = errors.New("no topology has been published under this kafka.prefix: " +
		"start one with `tallygate run` or `tallygate apply`")
)

// PublishState appends s to the log. version is nil unless s introduces a new topology.
func (l *Log) PublishState(ctx context.Context, s State, version *Version) error {
	r := record{Format: formatVersion, Nonce: rand.Text(), Time: time.Now().UTC(), State: s, Version: version}
	err := l.produceRecord(ctx, r)
	if err == nil {
		_, err = l.FetchGeneration(ctx, s.Generation)
	}
	if err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.records[s.Generation-1].Nonce != r.Nonce {
		return ErrVersionConflict
	}
	return nil
}

func (l *Log) produceRecord(ctx context.Context, r record) error {
	if l.client == nil {
		l.appendRecord(r)
		return nil
	}
	value, err := json.Marshal(r)
	if err == nil {
		err = l.client.EnsureTopics(ctx, l.client.Topics.Plans)
	}
	if err != nil {
		return err
	}
	return l.client.Produce(ctx, kafka.Outbox{l.client.Topics.Plans.Partition(0): {{Value: value}}})
}

// UpdateState applies edit to the latest state and publishes the result. It retries after a conflict.
func (l *Log) UpdateState(ctx context.Context, edit func(*State)) error {
	for {
		p, err := l.FetchLatest(ctx)
		if p == nil || err != nil {
			return cmp.Or(err, ErrNoPlan)
		}
		next := p.NewSuccessor()
		edit(&next)
		if err := l.PublishState(ctx, next, nil); !errors.Is(err, ErrVersionConflict) {
			return err
		}
	}
}

// PublishTopology publishes topology as the successor of baseVersion. It retries after a concurrent rollout step,
// and returns ErrVersionConflict if another version was published.
func (l *Log) PublishTopology(
	ctx context.Context, baseVersion int, topology *config.Topology, rebuild RebuildRequest, author, origin string,
) (*Plan, error) {
	version, err := NewUnpublishedVersion(topology)
	if err != nil {
		return nil, err
	}
	version.Number, version.Author, version.Origin = baseVersion+1, author, origin
	for {
		p, err := l.FetchLatest(ctx)
		if err != nil {
			return nil, err
		}
		version.Time = time.Now().UTC()
		next, err := p.ApplyTopology(topology, rebuild, version.Time)
		if err != nil {
			return nil, err
		}
		if next.Version != version.Number {
			return nil, ErrVersionConflict
		}
		switch err := l.PublishState(ctx, next, &version); {
		case err == nil:
			return l.FetchGeneration(ctx, next.Generation)
		case !errors.Is(err, ErrVersionConflict):
			return nil, err
		}
	}
}
