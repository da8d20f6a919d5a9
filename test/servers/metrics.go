package servers

import (
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/stretchr/testify/require"
)

// ReadSeries scrapes /metrics at address, and returns the value of each series of metric that has all of labels.
// The keys are the metric name followed by the series' labels.
func ReadSeries(t T, address, metric string, labels ...string) map[string]int {
	t.Helper()
	WaitUntil(t, address+" to serve metrics", func() bool { return isListening(address) })
	response, err := http.Get("http://" + address + "/metrics")
	require.NoError(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	values := map[string]int{}
	for line := range strings.Lines(string(text)) {
		spaceIndex := max(strings.LastIndexByte(line, ' '), 0)
		series, value := strings.TrimSuffix(line[:spaceIndex], "}"), strings.TrimSpace(line[spaceIndex:])
		name, _, _ := strings.Cut(series, "{")
		if name == metric && containsAll(series, labels) {
			count, err := strconv.ParseFloat(value, 64)
			require.NoError(t, err)
			values[series] = int(count)
		}
	}
	return values
}

// containsAll reports whether text contains each of substrings.
func containsAll(text string, substrings []string) bool {
	return !slices.ContainsFunc(substrings, func(substring string) bool { return !strings.Contains(text, substring) })
}

// SumSeries returns the sum of the values that ReadSeries returns.
func SumSeries(t T, address, metric string, labels ...string) (total int) {
	t.Helper()
	for _, count := range ReadSeries(t, address, metric, labels...) {
		total += count
	}
	return total
}

// ReadStageCount returns the number of records that stage has processed with outcome, in the process at address.
func ReadStageCount(t T, address, stage, outcome string) int {
	t.Helper()
	return SumSeries(t, address, "tallygate_stage_records_total", `stage="`+stage+`"`, `outcome="`+outcome+`"`)
}
