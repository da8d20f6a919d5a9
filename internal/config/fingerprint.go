package config

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	"github.com/cespare/xxhash/v2"
)

// Two versions of a topology element behave alike if their fingerprints are equal. Fingerprints are not stable across
// releases.

func computeHash(parts ...any) string {
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%#v", parts)))
}

// GetOrigin identifies the table or topic that the source reads. Each origin has its own watermark.
func (s *Source) GetOrigin() string { return s.Database + "/" + s.Table + "/" + s.Topic }

// computeWatermarkID sets the top bit, so that the ID differs from those of rules and sides.
func (s *Source) computeWatermarkID() uint32 {
	return uint32(xxhash.Sum64String(s.Name+"/"+s.GetOrigin())) | 1<<31
}

// GetSnapshotWatermarkID identifies the watermark whose value is the plan generation of the last complete snapshot.
func (s *Source) GetSnapshotWatermarkID() uint32 { return s.ID ^ 1<<30 }

// GetFingerprint hashes the settings that determine the source's changes.
func (s *Source) GetFingerprint() string {
	parts := []any{s.Name, s.GetOrigin(), s.Format, s.RowID.text, s.File, s.Purge.text, s.TimeZone.Location().String()}
	for _, c := range s.Columns {
		parts = append(parts, c.Name, c.Type)
	}
	return computeHash(parts...)
}

// GetFilterFingerprint hashes the settings that determine the filter stage's output for the side.
func (s *Side) GetFilterFingerprint() string {
	projection := s.Projection
	projection.Columns = sortNames(projection.Columns)
	return computeHash(s.Name, s.Source.GetFingerprint(), s.Filter.text, s.Per, projection)
}

// GetRowFingerprint hashes the settings that determine the map stage's output for the side.
func (s *Side) GetRowFingerprint() string {
	fields := s.GetCheckFields()
	return computeHash(s.GetFilterFingerprint(), s.lookups, s.listMappingTexts(),
		sortNames(s.CopiedColumns), sortNames(fields.Required), sortNames(fields.Summed))
}

func sortNames(names []string) []string { return slices.Sorted(slices.Values(names)) }

// GetKeyFingerprint hashes the settings that determine the key of each of the side's rows.
func (s *Side) GetKeyFingerprint() string {
	return computeHash(s.Source.GetFingerprint(), s.Per, s.Key.text, s.lookups)
}

func (s *Side) listMappingTexts() []string {
	texts := []string{s.Key.text}
	for _, field := range s.Map {
		texts = append(texts, field.Name, field.text)
	}
	return texts
}

// findCalledLookups matches by substring, so the result is a superset of the lookups that the side calls.
func (s *Side) findCalledLookups(all []*Lookup) (called []Lookup) {
	for _, lookup := range all {
		if s.Projection.CallsLookup && strings.Contains(strings.Join(s.listMappingTexts(), " "), lookup.Name) {
			called = append(called, *lookup)
		}
	}
	return called
}

// HasInputsOf reports whether t defines the source and the lookups of side, from another version, unchanged.
func (t *Topology) HasInputsOf(side *Side) bool {
	source := Find(t.Sources, side.Source.Name)
	return source != nil && source.GetFingerprint() == side.Source.GetFingerprint() &&
		slices.Equal(side.findCalledLookups(t.Lookups), side.lookups)
}

// GetFingerprint hashes all settings that the rule's cases depend on.
func (r *Rule) GetFingerprint() string {
	return computeHash(r.Grace, r.Retain, r.Shadow, r.GetCheckFingerprint())
}

// GetCheckFingerprint hashes the settings that determine whether a key passes the checks.
func (r *Rule) GetCheckFingerprint() string {
	var parts []any
	for _, side := range r.Sides {
		parts = append(parts, side.GetRowFingerprint(), side.IsTrigger, side.CanReread)
	}
	for _, check := range r.Checks.Items {
		parts = append(parts, check.Name, check.Source)
	}
	return computeHash(parts...)
}
