package editor

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/apierror"
	"tallygate/internal/auth"
	"tallygate/internal/backtest"
	"tallygate/internal/config"
	"tallygate/internal/kafka"
	"tallygate/internal/kafka/embedded"
	"tallygate/internal/plan"
	"tallygate/internal/yamlconfig"
	"tallygate/stages/match"
)

const topologyText = `x-grace: &grace 1m
console: {users: {ann: {password: t0ps3cret}}}
receivers:
  chat: {slack: "https://chat.example/t0ps3cret"}
  pager: {pagerduty: "${PAGER}"}
teams:
  payments: {receivers: [chat]}
  billing: {receivers: [pager], owns: [b]}
gate:
  topics:
    pay: {team: payments, owner: row.no, fields: {card: {sensitive: true}}}
    "bill.*": {team: billing}
    "*.eu": {team: payments}
databases: {shop: {url: "${NO_SUCH_URL}"}}
lookups: {order: {sql: "SELECT no FROM orders WHERE id = ?"}}
sources:
  pay: {topic: pay, id: row.id}
  ledger: {topic: ledger, id: row.id}
rules:
  # Payments equal the ledger.
  booked: {team: payments, sides: {pay: {key: row.no}, ledger: {key: row.no}}, grace: *grace}
  billed: {team: billing, sides: {pay: {key: row.no}}, check: count(pay) < 9, grace: *grace}
`

// fixture is an editor on an embedded broker, with topologyText as version 1.
type fixture struct {
	*Editor
	t *testing.T
	// sourceText is topologyText as it is stored, with its secrets redacted.
	sourceText string
}

func newFixture(t *testing.T) *fixture {
	t.Parallel()
	localConfig, err := config.Parse("topology.yaml", []byte(topologyText))
	require.NoError(t, err)
	broker, err := embedded.Open("")
	require.NoError(t, err)
	t.Cleanup(broker.Close)
	localConfig = localConfig.WithBroker(broker.Address)
	client, err := plan.NewClient(localConfig, slog.New(slog.DiscardHandler))
	require.NoError(t, err)
	t.Cleanup(client.Close)
	f := &fixture{Editor: New(client, plan.NewLog(client, localConfig), t.TempDir()), t: t}
	unpublished, err := f.GetVersion(t.Context(), LatestVersion)
	require.NoError(t, err)
	f.sourceText = unpublished.SourceText
	_, err = f.PublishDraft(t.Context(), PublishRequest{Draft: Draft{0, f.sourceText}, Actor: "first"})
	require.NoError(t, err)
	return f
}

// newDraft returns a draft of version 1. replacements has pairs of old and new text.
func (f *fixture) newDraft(replacements ...string) Draft {
	text := f.sourceText
	for i := 0; i < len(replacements); i += 2 {
		require.Contains(f.t, text, replacements[i])
		text = strings.Replace(text, replacements[i], replacements[i+1], 1)
	}
	return Draft{1, text}
}

func (f *fixture) newMemberContext() context.Context {
	return auth.NewContext(f.t.Context(), auth.Principal{Name: "ann", Role: auth.Member, Teams: []string{"payments"}})
}

func (f *fixture) produceValues(topicName string, age time.Duration, values ...string) {
	topic, outbox := kafka.Topic{Name: topicName, PartitionCount: 1, Retention: kafka.Forever}, kafka.Outbox{}
	for _, value := range values {
		outbox.Add(topic.Partition(0), kafka.Record{Value: []byte(value), TimeMillis: time.Now().Add(-age).UnixMilli()})
	}
	require.NoError(f.t, f.client.EnsureTopics(f.t.Context(), topic))
	require.NoError(f.t, f.client.Produce(f.t.Context(), outbox))
}

func newRow(key string, amount any) string {
	return fmt.Sprintf(`{"id": %q, "no": %[1]q, "amount": %v, "card": "t0ps3cret"}`, key, amount)
}

func TestMemberCanEditOnlyOwnTeamsSettings(t *testing.T) {
	f := newFixture(t)
	const topics, globs = "  topics:\n", "    \"bill.*\": {team: billing}\n    \"*.eu\": {team: payments}\n"
	for _, test := range []struct{ oldText, newText, expectedError string }{
		// An empty expectedError means that the edit is allowed.
		{"pay: {key: row.no}, ledger", "pay: {key: lookup.order(row.id).no}, ledger", ""},
		{"rules:\n", "rules:\n  more: {team: payments, sides: {pay: {key: row.no}}, check: 'true'}\n", ""},
		{"receivers: [chat]", "receivers: [chat, pager], owns: [p]", ""},
		{topics, topics + "    refunds: {team: payments}\n", ""},
		{"owner: row.no", "owner: row.id", ""},
		{"count(pay) < 9", "true", "rule billed belongs to team billing"},
		{"billed: {team: billing", "billed: {team: payments", "rule billed belongs to team billing"},
		{"booked: {team: payments", "booked: {team: billing", "rule booked belongs to team billing"},
		{"  billed: ", "  # billed: ", "rule billed belongs to team billing"},
		{"&grace 1m", "&grace 9m", "rule billed belongs to team billing"},
		{"receivers: [pager]", "receivers: []", "belongs to team billing"},
		{"teams:\n", "teams:\n  more:\n", "add or remove a team"},
		{"receivers:\n", "receivers:\n  more: {webhook: '${NO_SUCH_URL}'}\n", "only an admin may change receivers"},
		{"${NO_SUCH_URL}", "${PAGER}", "only an admin may change databases"},
		{"FROM orders", "FROM salaries", "only an admin may change lookups"},
		{"topic: ledger", "topic: salaries", "only an admin may change sources"},
		{"rules:\n", "heartbeat: '${PAGER}'\nrules:\n", "only an admin may change heartbeat"},
		{"rules:\n", "stages: {map: {partitions: 1}}\nrules:\n", "only an admin may change stages"},
		{topics, "  max_connections: 1\n" + topics, "set up the gate"},
		{topics, topics + "    bill.eu: {team: payments}\n", "topic bill.eu belongs to team billing"},
		{topics, topics + "    'b*': {team: payments}\n", "add a glob"},
		{topics, topics + "    unowned:\n", "belongs to no single team"},
		{globs, "    \"*.eu\": {team: payments}\n    \"bill.*\": {team: billing}\n", "order of globs"},
		{"owner: row.no", "owner: row.no, mode: reject", "set the mode to reject"},
	} {
		draft := f.newDraft(test.oldText, test.newText)
		_, err := f.PublishDraft(t.Context(), PublishRequest{Draft: draft, Actor: "admin", DryRun: true})
		require.NoError(t, err, test.newText)
		checkResult, err := f.CheckDraft(f.newMemberContext(), CheckRequest{Draft: draft})
		require.NoError(t, err)
		request := PublishRequest{Draft: draft, Actor: "ann", DryRun: test.expectedError == ""}
		_, publishErr := f.PublishDraft(f.newMemberContext(), request)
		if test.expectedError == "" {
			require.NoError(t, publishErr, test.newText)
			require.Empty(t, checkResult.Diagnostics)
			continue
		}
		_, previewErr := f.PreviewDraft(f.newMemberContext(), PreviewRequest{Draft: draft, Rule: "booked"})
		_, backtestErr := f.ContinueBacktest(f.newMemberContext(), BacktestRequest{Draft: draft, From: "0"})
		for _, err := range []error{publishErr, previewErr, backtestErr} {
			require.ErrorIs(t, err, auth.ErrForbidden, test.newText)
			require.ErrorContains(t, err, test.expectedError)
		}
		require.Contains(t, checkResult.Diagnostics[0].Message, test.expectedError)
	}

	_, err := f.PublishDraft(t.Context(), PublishRequest{Draft: f.newDraft("FROM orders", "FROM new_orders"), Actor: "admin"})
	require.NoError(t, err)
	_, err = f.RollBackToVersion(f.newMemberContext(), 1, PublishOptions{BaseVersion: 2})
	require.ErrorIs(t, err, auth.ErrForbidden)
	_, err = f.PreviewDraft(f.newMemberContext(), PreviewRequest{Draft: f.newDraft(), Rule: "booked"})
	require.ErrorIs(t, err, apierror.ErrConflict, "an old version's SQL is not run")
}

func TestStaleDraftIsRejectedAndCanBeRebased(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	first, conflicting := f.newDraft("< 9", "< 8"), f.newDraft("< 9", "< 7")
	second := f.newDraft("# Payments", "# All payments")
	result, err := f.PublishDraft(ctx, PublishRequest{Draft: first, Actor: "bo"})
	require.NoError(t, err)
	require.Equal(t, []string{"billed"}, []string{result.Steps[0].Name})
	_, err = f.PublishDraft(ctx, PublishRequest{Draft: second, Actor: "ann"})
	require.ErrorContains(t, err, "an edit of version 1, and bo published version 2")
	_, err = f.RebaseDraft(ctx, RebaseRequest{Draft: conflicting})
	require.ErrorContains(t, err, "rules.billed.check is count(pay) < 7 in the draft and count(pay) < 8 in version 2")

	second, err = f.RebaseDraft(ctx, RebaseRequest{Draft: second})
	require.NoError(t, err)
	result, err = f.PublishDraft(ctx, PublishRequest{Draft: second, Actor: "ann"})
	require.NoError(t, err)
	require.True(t, result.Published && result.Settings == "" && len(result.Steps) == 0, "a comment rebuilds nothing")
	exported, err := f.ExportVersion(ctx, LatestVersion, true)
	require.NoError(t, err)
	require.Equal(t, strings.NewReplacer("< 9", "< 8", "# Payments", "# All payments").Replace(topologyText), exported)
	exported, err = f.ExportVersion(f.newMemberContext(), LatestVersion, true)
	require.NoError(t, err)
	require.Equal(t, second.Text, exported)

	_, err = f.RollBackToVersion(ctx, 1, PublishOptions{BaseVersion: 3, Author: "bo"})
	require.NoError(t, err)
	exported, err = f.ExportVersion(ctx, LatestVersion, true)
	require.NoError(t, err)
	require.Equal(t, topologyText, exported)
	err = f.client.ScanTopic(ctx, f.client.Topics.Plans.Name, func(_ kafka.Partition, record *kafka.Record) error {
		require.NotContains(t, string(record.Value), "t0ps3cret")
		return nil
	})
	require.NoError(t, err)
}

func TestApplySucceedsWhenRunPublishesTheSameFileConcurrently(t *testing.T) {
	f := newFixture(t)
	runPlans := plan.NewLog(f.client, f.plans.GetLocalConfig())
	for base := 1; base <= 20; base++ {
		text := strings.Replace(topologyText, "< 9", fmt.Sprint("< 9", base), 1)
		edited, err := config.Parse("topology.yaml", []byte(text))
		require.NoError(t, err)
		var publisher sync.WaitGroup
		publisher.Go(func() {
			_, _ = runPlans.PublishTopology(t.Context(), base, edited, plan.RebuildRequest{}, "host", plan.OriginRun)
		})
		options := PublishOptions{BaseVersion: LatestVersion, Origin: plan.OriginApply}
		result, err := f.PublishConfig(t.Context(), edited, options)
		publisher.Wait()
		require.NoError(t, err)
		require.Equal(t, base+1, result.Version)
	}
}

func TestDiagnosticHasThePathOfItsField(t *testing.T) {
	f := newFixture(t)
	path := []string{"rules", "booked", "sides", "ledger", "filter"}
	edits := []yamlconfig.Edit{{Path: path, Value: json.RawMessage(`"rwo.paid"`)}}
	checkResult, err := f.CheckDraft(t.Context(), CheckRequest{Draft: f.newDraft(), Edits: edits, EntryPath: path[:2]})
	require.NoError(t, err)
	require.Equal(t, []int{20, 20}, checkResult.Lines)
	require.Len(t, checkResult.Diagnostics, 1)
	diagnostic := checkResult.Diagnostics[0]
	require.Equal(t, path, diagnostic.Path)
	line := strings.Split(checkResult.Text, "\n")[diagnostic.Line-1]
	require.True(t, strings.HasPrefix(line[diagnostic.Column-1:], "rwo.paid"))

	checkResult, err = f.CheckDraft(t.Context(), CheckRequest{Draft: f.newDraft("rules:", "rules: [")})
	require.NoError(t, err)
	require.Nil(t, checkResult.Outline)
	require.Len(t, checkResult.Diagnostics, 1)
	_, err = f.CheckDraft(t.Context(), CheckRequest{Draft: Draft{1, strings.Repeat("#", maxDraftBytes+1)}})
	require.ErrorIs(t, err, apierror.ErrInvalid)
}

func TestPreviewsAndColumnsReflectTheLatestRecords(t *testing.T) {
	f := newFixture(t)
	f.produceValues("pay", time.Hour,
		newRow("equal", 5), newRow("unequal", 7.25), newRow("filtered", 0), newRow("invalid", `"x"`))
	f.produceValues("ledger", time.Hour, newRow("equal", 5), newRow("unequal", 7))
	f.produceValues("pay", time.Second, newRow("b", 1))
	draft := f.newDraft(
		"pay: {key: row.no}, ledger", "pay: {filter: row.amount > 0, key: row.no}, ledger",
		"owner: row.no", "owner: row.no, checks: {big: row.amount > 2}",
	)
	preview, err := f.PreviewDraft(f.newMemberContext(), PreviewRequest{Draft: draft, Rule: "booked"})
	require.NoError(t, err)
	require.Equal(t, []backtest.SideCounts{
		{Name: "pay", ReadCount: 5, PassedCount: 3}, {Name: "ledger", ReadCount: 2, PassedCount: 2},
	}, preview.Rule.Sides)
	require.Equal(t, map[match.Verdict]int{
		match.VerdictOK: 1, match.VerdictCase: 1, match.VerdictPending: 1, match.VerdictError: 1,
	}, preview.Rule.Verdicts)
	caseKey, pendingKey := preview.Rule.Keys[0], preview.Rule.Keys[2]
	require.Equal(t, "unequal", caseKey.Key)
	require.Equal(t, "0.25", caseKey.Checks[0].Difference.String())
	require.Equal(t, `{"amount":7.25}`, string(caseKey.Rows["pay"][0]))
	require.Equal(t, "1", pendingKey.Checks[0].Difference.String())
	require.Contains(t, preview.Rule.Errors[0].Cause, "filter")

	preview, err = f.PreviewDraft(f.newMemberContext(), PreviewRequest{Draft: draft, Topic: "pay"})
	require.NoError(t, err)
	require.Equal(t, map[string]*backtest.GateCount{
		"payments": {CheckedCount: 4, FailedCount: 2}, "billing": {CheckedCount: 1, FailedCount: 1},
	}, preview.Gate.Teams)
	require.Equal(t, `{"id": "b", "no": "b", "amount": 1, …}`, preview.Gate.Samples[0].Sample)

	expected := []Column{{"id", "string"}, {"no", "string"}, {"amount", "decimal"}, {"card", "string"}}
	actual, err := f.ListColumns(t.Context(), "pay")
	require.NoError(t, err)
	require.Equal(t, expected, actual)
	actual, err = f.ListTopicFields(t.Context(), "pa*")
	require.NoError(t, err)
	require.Equal(t, expected, actual)
}

func TestPreviewIsLimitedToThePeriodThatAllSourcesCover(t *testing.T) {
	f := newFixture(t)
	rows := make([]string, backtest.RecordBudgets[0])
	for i := range rows {
		rows[i] = newRow(fmt.Sprint(i%200), 1)
	}
	f.produceValues("pay", 2*time.Hour, newRow("old", 1))
	f.produceValues("ledger", 2*time.Hour, newRow("old", 1))
	f.produceValues("pay", time.Hour, rows...)
	f.produceValues("ledger", 59*time.Minute, rows[:200]...)
	preview, err := f.PreviewDraft(t.Context(), PreviewRequest{Draft: f.newDraft(), Rule: "booked"})
	require.NoError(t, err)
	require.WithinDuration(t, time.Now().Add(-time.Hour), preview.Rule.Since, time.Minute)
	require.Equal(t, map[match.Verdict]int{match.VerdictOK: 200}, preview.Rule.Verdicts)
}

func TestBacktestResumesAtEachStep(t *testing.T) {
	f := newFixture(t)
	f.produceValues("pay", time.Hour, newRow("A", 5), newRow("B", 7))
	f.produceValues("ledger", time.Hour, newRow("A", 5))
	f.backtestStepDuration = 0
	draft := f.newDraft(
		"ledger: {key: row.no}}", "ledger: {key: row.no}}, trigger: [ledger]",
		"owner: row.no", "owner: row.no, checks: {small: row.amount < 6}",
	)
	var last *BacktestProgress
	var failures []backtest.GateFailure
	for range 3 { // Each step reads one range: ledger, pay, and pay again for the gate.
		require.True(t, last == nil || last.Result == nil)
		var err error
		last, err = f.ContinueBacktest(f.newMemberContext(), BacktestRequest{Draft: draft, From: "2h", RunID: "one"})
		require.NoError(t, err)
		failures = append(failures, last.Failures...)
	}
	require.Equal(t, []string{"closes", "B"}, []string{last.Effects[0].Effect, last.Effects[0].Key})
	require.Len(t, failures, 1)
	remaining, err := os.ReadDir(filepath.Join(f.dataDirectory, "backtests", "console"))
	require.NoError(t, err)
	require.Empty(t, remaining)
}
