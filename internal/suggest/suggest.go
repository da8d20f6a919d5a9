// Package suggest finds the name that a user probably meant.
package suggest

import (
	"strings"

	"github.com/agnivade/levenshtein"
)

// FormatHint returns " (did you mean NAME?)" for the candidate with the least edit distance to name, or "" if none
// is close.
func FormatHint(name string, candidates []string) string {
	hint, minDistance := "", 2+len(name)/4
	for _, candidate := range candidates {
		if max(len(name)-len(candidate), len(candidate)-len(name)) >= minDistance {
			continue
		}
		distance := levenshtein.ComputeDistance(strings.ToLower(name), strings.ToLower(candidate))
		if distance < min(minDistance, len(name)) {
			hint, minDistance = " (did you mean "+candidate+"?)", distance
		}
	}
	return hint
}
