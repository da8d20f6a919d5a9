package event_test

import (
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/event"
)

func TestDuplicateDoesNotReactivateEndedSilence(t *testing.T) {
	created := event.Silence{ID: "s", EndsAt: time.Unix(200, 0)}
	ended := event.Silence{ID: "s", EndsAt: time.Unix(100, 0), EndedBy: "ann"}
	table := event.SilenceTable{}
	for _, record := range []event.Silence{created, ended, created} {
		table.Apply(record)
	}
	require.Equal(t, ended, table["s"])
}

func FuzzSilencePatternAgreesWithRegexp(f *testing.F) {
	for _, seed := range [][2]string{{"T-*", "T-1"}, {"a*a", "a"}, {"*b*b", "abb"}, {`["*"]`, `["x/y"]`}, {"a", "ab"}} {
		f.Add(seed[0], seed[1])
	}
	f.Fuzz(func(t *testing.T, pattern, key string) {
		reference, err := regexp.Compile("(?s)^" + strings.ReplaceAll(regexp.QuoteMeta(pattern), `\*`, ".*") + "$")
		if err == nil && key == strings.ToValidUTF8(key, "") {
			silence := event.Silence{Matchers: map[string]string{"key": pattern}}
			require.Equal(t, key != "" && reference.MatchString(key), silence.Matches(map[string]string{"key": key}))
		}
	})
}
