package config

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"
)

const minimalTopology = `sources:
  pay: {topic: pay}
  ledger: {topic: ledger}
rules:
  对账:
    sides:
      pay: {key: row.no}
      ledger: {key: [row.a, row.b]}
`

func TestDefaults(t *testing.T) {
	topology, err := Parse("t.yaml", []byte(minimalTopology))
	require.NoError(t, err)
	rule := topology.Rules[0]
	require.Nil(t, topology.Kafka)
	require.Equal(t, 5*time.Minute, rule.Grace.Duration)
	require.Equal(t, 12, topology.Stages.Match.Partitions)
	require.Equal(t, 10*time.Minute, topology.Stages.Map.Retries[3].Duration)
	require.Equal(t, "sum(pay.amount) == sum(ledger.amount)", rule.Checks.Items[0].Source)
	require.Equal(t, []string{"a", "b", "amount"}, rule.Sides[1].Projection.Columns)
}

func TestDiagnosticsHavePositionAndCause(t *testing.T) {
	for _, test := range []struct{ suffix, expected string }{
		{"    grase: 1m", "t.yaml:9:5: rules.对账: unknown key grase (did you mean grace?)"},
		{"    grace: 5", `t.yaml:9:12: rules.对账.grace: "5" is not a duration`},
		{"    check: sum(pay.a) == sum(legder.a)", "9:30: rules.对账.check.check: unknown name legder (did you mean ledger?)"},
		{"    check: \"count(pay) == x\"", "t.yaml:9:27:"},
		{"    check: |\n      true &&\n      x > 1", "t.yaml:11:7:"},
		{"    check: ! true", "starts with ! needs quotes"},
		{"    check: !has(pay.a)", "starts with ! needs quotes"},
		{"    trigger: [pay, refund]", `t.yaml:9:20: rules.对账.trigger.1: there is no side named "refund"`},
		{"    sides: {}", "t.yaml:9:5: rules.对账: duplicate key sides"},
		{"\tgrace: 1m", "spaces, not tabs"},
		{"      x: {key: round(row.a, 2)}", "a value with a comma needs quotes"},
		{"      x: {source: pay}", "key is missing"},
		{"      x: {source: pay, key: lookup.a(1)}", "unknown lookup a"},
		{"stages: {match: {partitions: 0}}", "must be from 1 to 1024"},
		{"teams: {a: {}, b: {}}", "expected one of [a b]"},
		{"    grace：1m\n    retain: 1d", "t.yaml:9:10: this is a full-width colon"},
		{"    grace:1m\n    retain: 1d", "t.yaml:9:10: a key's colon needs a space"},
		{"\u3000\u3000grace: 1m\n    retain: 1d", "t.yaml:9:1: this is a no-break or full-width space"},
		{"    grace:\u00a01m\n    retain: 1d", "t.yaml:9:11: this is a no-break or full-width space"},
		{"   grace: 1m", "t.yaml:9:4: did not find expected key; the line is not indented like"},
		{"# 账 \xb6\xd4\xd5\xcb", "t.yaml:9:5: this is not UTF-8 text"},
		{"    retain: 3M", `t.yaml:9:13: rules.对账.retain: "3M" may mean months or minutes`},
		{"      x: {source: pay, key: row.订单号}", "as in row['金额']"},
		{"    check: count(pay) = 1", "compare with =="},
		{"    check: true AND false", "write &&, || and !"},
		{"    check: pay[0].a is null", "write == null"},
		{"    check: pay[0].a == ‘PAID’", "ASCII quotes"},
		{"    check: count（pay） == 1", "full-width character"},
		{"gate: {topics: {t: {fields: &f {a: {fields: *f}}}}}", "t.yaml:9:36: this mapping contains itself"},
		{"---\nrules: {}", "second YAML document"},
	} {
		_, err := Parse("t.yaml", []byte(minimalTopology+test.suffix))
		require.ErrorContains(t, err, test.expected)
	}
}

func TestLoadAcceptsCommonEncodingsAndSpellings(t *testing.T) {
	text := "x-side: &side {key: row.no, per: Row}\n" + minimalTopology +
		"      more: {<<: *side, source: pay}\n    grace: 90 s\n    retain: 1.5 Days\n"
	crlfText := strings.ReplaceAll(text, "\n", "\r\n")
	utf16Text, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(crlfText)
	require.NoError(t, err)
	for _, saved := range []string{text, "\ufeff" + crlfText, utf16Text} {
		file := filepath.Join(t.TempDir(), "t.yaml")
		require.NoError(t, os.WriteFile(file, []byte(saved), 0o600))
		topology, err := Load(file)
		require.NoError(t, err)
		require.Equal(t, 90*time.Second, topology.Rules[0].Grace.Duration)
		require.Equal(t, 36*time.Hour, topology.Rules[0].Retain.Duration)
		require.Equal(t, "row.no", topology.Rules[0].Sides[2].Key.Source)
	}
}

// This test times out if the work per value grows with the length of its line or the size of its mapping.
func TestValueLimitAppliesToOneLongLine(t *testing.T) {
	var teams strings.Builder
	for i := range 1000 {
		fmt.Fprintf(&teams, "t%d: {owns: *many}, ", i)
	}
	anchors := "x-pad: " + strings.Repeat("账", 1<<20) + ", x-many: &many [" + strings.Repeat("a,", 1000) + "]"
	_, err := Parse("t.yaml", []byte("{"+anchors+", teams: {"+teams.String()+"}}"))
	require.ErrorContains(t, err, "more than 1000000 values")
}

func TestSecretsResolveLateAndNeverPrint(t *testing.T) {
	secret := Secret("https://x/${HOOK_TOKEN}?$raw")
	_, err := secret.Resolve()
	require.EqualError(t, err, "the environment variable HOOK_TOKEN is not set")
	t.Setenv("HOOK_TOKEN", "a: {b")
	value, err := secret.Resolve()
	require.NoError(t, err)
	require.Equal(t, "https://x/a: {b?$raw", value)
	require.NotContains(t, fmt.Sprintf("%v %s", secret, Hook{URL: secret}), "https")
}

func FuzzParse(f *testing.F) {
	f.Add(minimalTopology + "    check: {a: count(pay) > 0.5}\nkafka: &a {<<: *a, tls: true}")
	f.Fuzz(func(t *testing.T, text string) {
		topology, err := Parse("t.yaml", []byte(text))
		require.NotEqual(t, topology == nil, err == nil)
	})
}
