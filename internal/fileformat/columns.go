package fileformat

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// columnResolver maps a file's column names to those in the topology.
type columnResolver struct {
	expected         []string // the topology's names, sorted
	byNormalizedName map[string]string
}

func newColumnResolver(options Options) columnResolver {
	names := slices.Concat(options.RequiredColumns, slices.Collect(maps.Keys(options.ColumnTypes)))
	slices.Sort(names)
	r := columnResolver{slices.Compact(names), map[string]string{}}
	for _, name := range r.expected {
		r.byNormalizedName[normalizeName(name)] = name
	}
	return r
}

var separatorRemover = strings.NewReplacer("_", "", "-", "", " ", "", "\u00a0", "")

// normalizeName returns the same text for "Order No", "order_no" and "orderNo".
func normalizeName(name string) string { return separatorRemover.Replace(strings.ToLower(name)) }

// resolveNames replaces each of fileNames with the expected name that it normalizes to. An exact match takes
// precedence over a normalized one.
func (r columnResolver) resolveNames(fileNames []string) []string {
	trimmed := make([]string, len(fileNames))
	for i, name := range fileNames {
		trimmed[i] = strings.TrimSpace(name)
	}
	resolved := slices.Clone(trimmed)
	for i, name := range trimmed {
		expected, ok := r.byNormalizedName[normalizeName(name)]
		if ok && !slices.Contains(r.expected, name) && !slices.Contains(trimmed, expected) {
			resolved[i] = expected
		}
	}
	return resolved
}

func checkDistinctNames(names []string) error {
	isSeen := make(map[string]bool, len(names))
	for _, name := range names {
		if isSeen[name] && name != "" {
			return fmt.Errorf("two columns are named %q", name)
		}
		isSeen[name] = true
	}
	return nil
}
