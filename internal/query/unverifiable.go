package query

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"
	"unique"

	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/topics"
)

type UnverifiableGroup struct {
	Rule   string `json:"rule"`
	Team   string `json:"team"`
	Cause  string `json:"cause"`
	Shadow bool   `json:"shadow,omitempty"`
}

// UnverifiableKey is a key that has no verdict because some of its rows are missing.
type UnverifiableKey struct {
	UnverifiableGroup
	Key string `json:"key"`
	// Since is the event time at which the key became unverifiable.
	Since time.Time `json:"since"`
}

type UnverifiableCount struct {
	UnverifiableGroup
	Count int `json:"count"`
}

// UnverifiablePage is one page of the keys that match a filter. Total and Causes cover all pages.
type UnverifiablePage struct {
	Items  []UnverifiableKey   `json:"items"`
	Total  int                 `json:"total"`
	Causes []UnverifiableCount `json:"causes"`
}

// unverifiableIndex is the materialized view of the unverifiable topic.
type unverifiableIndex struct {
	// entries is keyed by the record key, RULE/KEY.
	entries map[string]unverifiableEntry
	// sortedKeys caches the sorted keys of entries. Each change resets it to nil.
	sortedKeys []string
	keyCounts  map[UnverifiableGroup]int
}

type unverifiableEntry struct {
	group       unique.Handle[UnverifiableGroup]
	sinceMicros int64
}

func newUnverifiableIndex() unverifiableIndex {
	return unverifiableIndex{entries: map[string]unverifiableEntry{}, keyCounts: map[UnverifiableGroup]int{}}
}

func (x *unverifiableIndex) addRecord(partition kafka.Partition, record *kafka.Record) error {
	if record.Value == nil {
		x.removeKey(string(record.Key))
		return nil
	}
	return newDecodingVisitor("an unverifiable key", x.applyUpdate)(partition, record)
}

func (x *unverifiableIndex) applyUpdate(update event.UnverifiableKey) {
	key, group := string(update.GetPartitionKey()), UnverifiableGroup{update.Rule, update.Team, update.Cause, update.Shadow}
	x.removeKey(key)
	if !update.Cleared {
		x.entries[key], x.sortedKeys = unverifiableEntry{unique.Make(group), update.Time.UnixMicro()}, nil
		x.keyCounts[group]++
	}
}

func (x *unverifiableIndex) removeKey(key string) {
	if entry, found := x.entries[key]; found {
		x.keyCounts[entry.group.Value()]--
		x.sortedKeys = nil
		delete(x.entries, key)
	}
}

func (x *unverifiableIndex) getPage(rule, team string, offset, limit int) UnverifiablePage {
	matches := func(g UnverifiableGroup) bool { return matchesFilter(rule, g.Rule) && matchesFilter(team, g.Team) }
	page := UnverifiablePage{Items: []UnverifiableKey{}, Causes: []UnverifiableCount{}}
	for group, keyCount := range x.keyCounts {
		if keyCount > 0 && matches(group) {
			page.Total, page.Causes = page.Total+keyCount, append(page.Causes, UnverifiableCount{group, keyCount})
		}
	}
	slices.SortFunc(page.Causes, func(a, b UnverifiableCount) int {
		return cmp.Or(cmp.Compare(a.Rule, b.Rule), cmp.Compare(a.Cause, b.Cause), cmp.Compare(a.Team, b.Team))
	})
	if x.sortedKeys == nil {
		x.sortedKeys = slices.Sorted(maps.Keys(x.entries))
	}
	limit = min(limit, page.Total-offset)
	for i := 0; len(page.Items) < limit; i++ {
		entry := x.entries[x.sortedKeys[i]]
		switch group := entry.group.Value(); {
		case !matches(group):
		case offset > 0:
			offset--
		default:
			key := x.sortedKeys[i][len(group.Rule)+1:]
			page.Items = append(page.Items, UnverifiableKey{group, key, time.UnixMicro(entry.sinceMicros).UTC()})
		}
	}
	return page
}

// ListUnverifiable returns one page of unverifiable keys, sorted by rule and key. An empty rule or team matches all.
func (s *Store) ListUnverifiable(
	ctx context.Context, rule, team string, offset, limit int,
) (page UnverifiablePage, err error) {
	err = s.unverifiable.WithLock(ctx, func(index *unverifiableIndex, cursor topics.Cursor) error {
		err := s.catchUp(ctx, s.client.Topics.Unverifiable, time.Time{}, cursor, index.addRecord)
		page = index.getPage(rule, team, offset, limit)
		return err
	})
	if err != nil || page.Total > 0 {
		return page, err
	}
	names := s.ListNames()
	return page, cmp.Or(validateName("rule", rule, names.Rules), validateName("team", team, names.Teams))
}
