package query

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cespare/xxhash/v2"

	"tallygate/internal/apierror"
	"tallygate/internal/auth"
	"tallygate/internal/config"
	"tallygate/internal/expr"
	"tallygate/internal/kafka"
	"tallygate/internal/query/caseindex"
	"tallygate/internal/redact"
	"tallygate/internal/topics"
	"tallygate/stages"
	"tallygate/stages/deadletter"
	"tallygate/stages/filter"
	"tallygate/stages/frame"
	"tallygate/stages/mapper"
)

// DeadLetterSelector selects dead letters. An empty field matches all.
type DeadLetterSelector struct {
	Stage string   `json:"stage,omitempty"`
	Rule  string   `json:"rule,omitempty"`
	Team  string   `json:"team,omitempty"`
	IDs   []string `json:"ids,omitempty"`
	// Keyless selects the dead letters whose key is unknown. With Rule, it includes those that have no rule.
	Keyless bool `json:"keyless,omitempty"`
}

func (s DeadLetterSelector) IsEmpty() bool {
	return len(s.IDs) == 0 && s.Stage+s.Rule+s.Team == "" && !s.Keyless
}

// SelectStages removes the stages that do not match s.Stage from candidates.
func (s DeadLetterSelector) SelectStages(candidates []*stages.Stage) []*stages.Stage {
	return slices.DeleteFunc(candidates, func(stage *stages.Stage) bool { return !matchesFilter(s.Stage, stage.Name) })
}

// SelectDeadLetters removes the dead letters that do not match the other fields from candidates. It returns
// ErrNotFound if one of s.IDs is not in the result.
func (s DeadLetterSelector) SelectDeadLetters(candidates []stages.DeadLetter) ([]stages.DeadLetter, error) {
	isFoundByID := map[string]bool{}
	for _, id := range s.IDs {
		isFoundByID[id] = false
	}
	selected := slices.DeleteFunc(candidates, func(d stages.DeadLetter) bool {
		_, isRequested := isFoundByID[d.ID]
		matches := (matchesFilter(s.Rule, d.Rule) || s.Keyless && d.Rule == "") && matchesFilter(s.Team, d.Team) &&
			(!s.Keyless || deadletter.IsKeyless(d)) && (len(s.IDs) == 0 || isRequested)
		if matches && isRequested {
			isFoundByID[d.ID] = true
		}
		return !matches
	})
	for _, id := range s.IDs {
		if !isFoundByID[id] {
			return nil, apierror.NewNotFound("no dead letter %q is pending", id)
		}
	}
	return selected, nil
}

// HashDeadLetterIDs returns an order-independent hash of the IDs, which the API calls the list's revision.
func HashDeadLetterIDs(deadLetters []stages.DeadLetter) string {
	var sum uint64
	for _, deadLetter := range deadLetters {
		sum += xxhash.Sum64String(deadLetter.ID)
	}
	return fmt.Sprintf("%016x", sum)
}

// visitDeadLetterIndexes catches up and visits the index of each of stageNames. To save memory, the indexed dead
// letters have no Input.
func (s *Store) visitDeadLetterIndexes(
	ctx context.Context, stageNames []string, visit func(stageName string, index *deadletter.Index),
) error {
	return s.deadLetters.WithLock(ctx, func(indexes *map[string]*deadletter.Index, cursor topics.Cursor) error {
		for _, name := range stageNames {
			index := (*indexes)[name]
			if index == nil {
				index = deadletter.NewIndex(func(deadLetter stages.DeadLetter) *stages.DeadLetter {
					deadLetter.Input = nil
					return &deadLetter
				})
				(*indexes)[name] = index
			}
			addRecord := func(_ kafka.Partition, record *kafka.Record) error { return index.AddRecord(record) }
			if err := s.catchUp(ctx, s.client.Topics.GetDeadLetterTopic(name), time.Time{}, cursor, addRecord); err != nil {
				return err
			}
			visit(name, index)
		}
		return nil
	})
}

func listStageNames(selected []*stages.Stage) (names []string) {
	for _, stage := range selected {
		names = append(names, stage.Name)
	}
	return names
}

// ListDeadLetters returns the pending dead letters that match selector, or the discarded ones if isDiscarded is
// set. They are ordered by stage and then oldest first, and have no Input.
func (s *Store) ListDeadLetters(
	ctx context.Context, selector DeadLetterSelector, isDiscarded bool,
) (deadLetters []stages.DeadLetter, err error) {
	p, err := s.Plans.FetchEffective(ctx)
	if err != nil {
		return nil, err
	}
	stageNames := listStageNames(selector.SelectStages(s.ListStages(p)))
	err = s.visitDeadLetterIndexes(ctx, stageNames, func(_ string, index *deadletter.Index) {
		if isDiscarded {
			deadLetters = append(deadLetters, index.ListDiscarded()...)
		} else {
			deadLetters = append(deadLetters, index.ListPending()...)
		}
	})
	if err != nil {
		return nil, err
	}
	return selector.SelectDeadLetters(deadLetters)
}

// DeadLetterDetail is a dead letter whose input is also decoded to JSON, in Record.
type DeadLetterDetail struct {
	stages.DeadLetter
	Record json.RawMessage `json:"record,omitempty"`
	// IsRedacted is set for a caller who is not an admin. Input is then nil, and Record has only the columns that
	// rules read.
	IsRedacted bool `json:"redacted,omitempty"`
}

// GetDeadLetter returns the pending or discarded dead letter with id, including its input.
func (s *Store) GetDeadLetter(ctx context.Context, id string) (detail DeadLetterDetail, err error) {
	selector := DeadLetterSelector{IDs: []string{id}}
	selected, err := s.ListDeadLetters(ctx, selector, false)
	if errors.Is(err, apierror.ErrNotFound) {
		selected, err = s.ListDeadLetters(ctx, selector, true)
	}
	if err != nil {
		return detail, err
	}
	detail.DeadLetter = selected[0]
	topic, locations := s.client.Topics.GetDeadLetterTopic(detail.Stage), []caseindex.RecordLocation{{Offset: detail.Offset}}
	err = s.fetchRecords(ctx, topic, locations, func(_ kafka.Partition, record *kafka.Record) error {
		stored, err := stages.DecodeDeadLetter(record.Value)
		if stored.Input != nil {
			detail.Input = stored.Input
			detail.Record, err = json.Marshal(decodeInput(stored.Input.Value))
		}
		return err
	})
	if auth.FromContext(ctx).Role != auth.Admin {
		detail.IsRedacted, detail.Input = detail.Input != nil, nil
		detail.Record = projectRecord(s.GetConfig(), &detail)
	}
	return detail, err
}

// decodeInput returns the before and after images if value is a frame, and otherwise the result of toJSONValue.
func decodeInput(value []byte) any {
	var entry frame.Entry
	if frame.DecodeEntries(value, &entry, func([]byte) {}) == nil {
		return map[string]expr.EncodedRow{"before": entry.Before, "after": entry.After}
	}
	return toJSONValue(value)
}

// toJSONValue returns a value that marshals as value itself if that is valid JSON, and otherwise as a string.
func toJSONValue(value []byte) any {
	if json.Valid(value) {
		return json.RawMessage(value)
	}
	return string(value)
}

// projectRecord returns the columns of detail.Record that rules read, or nil if it is not a row of a known side.
func projectRecord(topology *config.Topology, detail *DeadLetterDetail) json.RawMessage {
	var side *config.Side
	if rule := config.Find(topology.Rules, detail.Rule); rule != nil {
		side = config.Find(rule.Sides, detail.Side)
	}
	switch {
	case side == nil:
	case detail.Stage == filter.Name && side.Source.HasOwnTopic() && !side.Source.HasCapturer():
		return redact.ListSourceColumns(side.Source).ProjectJSONRow(detail.Record)
	case detail.Stage == filter.Name || detail.Stage == mapper.StageName:
		return redact.ListSourceColumns(side.Source).ProjectJSONChange(detail.Record)
	}
	return nil
}
