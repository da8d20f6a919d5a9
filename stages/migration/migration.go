// Package migration runs a long operation on a shard, such as a state export or a plan switch, in bounded steps that
// can resume after a restart.
//
// An operation is a list of named phases. The caller stores its Progress in the same batch as each step's writes.
package migration

import (
	"encoding/binary"
	"fmt"
	"slices"

	"tallygate/internal/varint"
)

// Step does a bounded part of a phase. cursor is empty in the first call. It returns the next cursor, or nil if the
// phase is complete.
type Step func(cursor []byte) []byte

// Phase is one part of an operation. The pair of Name and RevisionID is stored, and is unique within the operation.
type Phase struct {
	Name string
	// RevisionID is the rule revision that the phase works on, or 0.
	RevisionID uint32
	Step       Step
}

// PhaseComplete is the Progress.PhaseName after the last phase.
const PhaseComplete = "complete"

// Progress identifies the next step of an operation. The zero value selects the start of the first phase.
type Progress struct {
	PhaseName  string
	RevisionID uint32
	Cursor     []byte
}

func (p *Progress) IsStarted() bool { return p.PhaseName != "" }

func (p *Progress) IsComplete() bool { return p.PhaseName == PhaseComplete }

// RunStep runs the next step of an incomplete operation, and advances p. phases must not be empty.
func (p *Progress) RunStep(phases []Phase) error {
	index := slices.IndexFunc(phases, func(phase Phase) bool {
		return !p.IsStarted() || phase.Name == p.PhaseName && phase.RevisionID == p.RevisionID
	})
	if index < 0 {
		return fmt.Errorf("resume state migration: unknown phase %q of rule revision %d", p.PhaseName, p.RevisionID)
	}
	cursor := phases[index].Step(p.Cursor)
	if cursor == nil {
		index++
	}
	*p = Progress{PhaseName: PhaseComplete}
	if index < len(phases) {
		*p = Progress{phases[index].Name, phases[index].RevisionID, cursor}
	}
	return nil
}

// Append appends the stored form of p.
func (p *Progress) Append(dst []byte) []byte {
	return varint.AppendBytes(binary.AppendUvarint(varint.AppendBytes(dst, p.PhaseName), uint64(p.RevisionID)), p.Cursor)
}

// ReadProgress is the inverse of Append. The result does not alias the reader's input.
func ReadProgress(reader *varint.Reader) Progress {
	return Progress{string(reader.ReadBytes()), uint32(reader.ReadUvarint()), slices.Clone(reader.ReadBytes())}
}
