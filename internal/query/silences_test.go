package query

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/config"
)

func TestExplainUnmatchable(t *testing.T) {
	const withoutGate = `
receivers: {oncall: {webhook: "http://127.0.0.1:1"}, chat: {slack: "http://127.0.0.1:1"}}
teams: {payments: {receivers: [oncall]}, billing: {receivers: [chat]}}
sources: {pay: {topic: pay}}
rules: {booked: {team: payments, sides: {pay: {key: row.no}}, check: count(pay) == 1}}
`
	const withGate = withoutGate + "gate: {topics: {usage: {team: billing, checks: {positive: row.cost > 0}}}}"
	for _, test := range []struct{ topologyYAML, matchers, expectedCause string }{
		{withoutGate, "rule=booked key=T-* team=payments receiver=oncall", ""},
		{withoutGate, "source=pay team=payments receiver=oncall", ""},
		{withoutGate, "rule=later-* team=billing", ""},
		{withGate, "rule=positive topic=usage owner=A team=billing", ""},
		{withGate, "rule=required field=cost", ""},

		{withoutGate, "rule=booked source=pay", "no notification has both the labels rule and source"},
		{withoutGate, "key=* source=*", "no notification has both the labels key and source"},
		{withGate, "key=A topic=usage", "no notification has both the labels key and topic"},
		{withoutGate, "topic=pay", "the topology has no gate"},
		{withGate, "rule=booked topic=pay", "rule booked is not a gate rule"},
		{withGate, "rule=boked key=A", "did you mean booked?"},
		{withGate, "rule=booked team=billing", "team billing receives no notifications for rule booked"},
		{withoutGate, "source=pay team=billing", "team billing receives no notifications for source pay"},
		{withoutGate, "rule=booked receiver=chat", "receiver chat receives no notifications for rule booked"},
		{withoutGate, "team=billing receiver=oncall", "receiver oncall receives no notifications for team billing"},
	} {
		topology, err := config.Parse("topology.yaml", []byte(test.topologyYAML))
		require.NoError(t, err)
		matchers := map[string]string{}
		for matcher := range strings.FieldsSeq(test.matchers) {
			label, pattern, _ := strings.Cut(matcher, "=")
			matchers[label] = pattern
		}
		actualCause := ExplainUnmatchable(topology, matchers)
		require.Equal(t, test.expectedCause == "", actualCause == "", "%s: %s", test.matchers, actualCause)
		require.Contains(t, actualCause, test.expectedCause)
	}
}
