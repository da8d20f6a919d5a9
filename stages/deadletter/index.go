package deadletter

import (
	"cmp"
	"errors"
	"slices"
	"unique"

	"tallygate/internal/change"
	"tallygate/internal/kafka"
	"tallygate/internal/varint"
	"tallygate/stages"
)

// Index is the materialized view of one dead-letter topic. A dead letter is pending until it is redriven, discarded
// or superseded. All maps but keylessCounts are keyed by DeadLetter.ID.
type Index struct {
	project   func(stages.DeadLetter) *stages.DeadLetter
	pending   map[string]indexEntry
	discarded map[string]*stages.DeadLetter
	// supersededVersions has the highest RowVersion that a Superseded marker has cleared.
	supersededVersions map[string]change.Version
	// keylessCounts counts the pending keyless dead letters by rule. The empty name stands for every rule.
	keylessCounts map[string]int
}

type indexEntry struct {
	offset     int64
	rowVersion change.Version
	isKeyless  bool
	rule       unique.Handle[string]
	// letter is nil in an index without a projection.
	letter *stages.DeadLetter
}

// NewIndex returns an empty index. project returns the fields of a dead letter to retain. If it is nil, the index
// supports only the Count methods.
func NewIndex(project func(stages.DeadLetter) *stages.DeadLetter) *Index {
	return &Index{
		project: project, pending: map[string]indexEntry{}, discarded: map[string]*stages.DeadLetter{},
		supersededVersions: map[string]change.Version{}, keylessCounts: map[string]int{},
	}
}

// IsKeyless reports whether the row of letter is missing from the keys of its rule, or of every rule if it names none.
func IsKeyless(letter stages.DeadLetter) bool {
	return letter.Keyless || letter.Rule == "" && slices.Contains(RowStages, letter.Stage)
}

// AddRecord applies the next record of the topic.
func (x *Index) AddRecord(record *kafka.Record) error {
	letter, err := stages.DecodeDeadLetter(record.Value)
	if errors.Is(err, varint.ErrNewerFormat) {
		return err
	}
	if err != nil { // No stage wrote the record, so it represents no lost input.
		return nil
	}
	entry, isPending := x.pending[letter.ID]
	switch {
	case !letter.IsMarker():
		letter.Offset = record.Offset
		x.addPending(letter)
	case letter.Superseded:
		if !x.isSuperseded(letter) {
			x.supersededVersions[letter.ID] = letter.RowVersion
		}
		if entry.rowVersion.Compare(letter.RowVersion) <= 0 {
			x.removePending(letter.ID)
		}
	case isPending && entry.offset <= letter.Offset:
		if letter.Discard != nil && entry.letter != nil {
			entry.letter.Discard, x.discarded[letter.ID] = letter.Discard, entry.letter
		}
		x.removePending(letter.ID)
	}
	return nil
}

func (x *Index) isSuperseded(letter stages.DeadLetter) bool {
	version, found := x.supersededVersions[letter.ID]
	return found && version.Compare(letter.RowVersion) >= 0
}

func (x *Index) addPending(letter stages.DeadLetter) {
	if x.isSuperseded(letter) {
		return
	}
	x.removePending(letter.ID)
	entry := indexEntry{
		offset: letter.Offset, rowVersion: letter.RowVersion, isKeyless: IsKeyless(letter), rule: unique.Make(letter.Rule),
	}
	if x.project != nil {
		entry.letter = x.project(letter)
	}
	x.pending[letter.ID] = entry
	if entry.isKeyless {
		x.keylessCounts[letter.Rule]++
	}
}

func (x *Index) removePending(id string) {
	if entry := x.pending[id]; entry.isKeyless {
		x.keylessCounts[entry.rule.Value()]--
	}
	delete(x.pending, id)
}

func (x *Index) CountPending() int { return len(x.pending) }

// CountKeyless returns the number of pending dead letters whose rows are missing from the keys of rule.
func (x *Index) CountKeyless(rule string) int { return x.keylessCounts[rule] + x.keylessCounts[""] }

// ListPending returns the pending dead letters, oldest first.
func (x *Index) ListPending() []stages.DeadLetter {
	letters := make([]stages.DeadLetter, 0, len(x.pending))
	for _, entry := range x.pending {
		letters = append(letters, *entry.letter)
	}
	return sortByOffset(letters)
}

// ListDiscarded returns the discarded dead letters, oldest first, each with its latest Discard.
func (x *Index) ListDiscarded() []stages.DeadLetter {
	letters := make([]stages.DeadLetter, 0, len(x.discarded))
	for _, letter := range x.discarded {
		letters = append(letters, *letter)
	}
	return sortByOffset(letters)
}

func sortByOffset(letters []stages.DeadLetter) []stages.DeadLetter {
	slices.SortFunc(letters, func(a, b stages.DeadLetter) int { return cmp.Compare(a.Offset, b.Offset) })
	return letters
}
