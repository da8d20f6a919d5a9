package editor

import (
	"context"
	"encoding/json"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/auth"
)

const paymentRow = `{"id": 1, "no": "A-1", "amount": 5, "email": "ann@private.example", "card": "4111-private"}`

// runDraft returns the JSON of a preview and of a backtest, with their errors.
func (f *fixture) runDraft(ctx context.Context, draft Draft, rule, topic string) (outputs [2]string, errs [2]error) {
	var results [2]any
	results[0], errs[0] = f.PreviewDraft(ctx, PreviewRequest{Draft: draft, Rule: rule, Topic: topic})
	results[1], errs[1] = f.ContinueBacktest(ctx, BacktestRequest{Draft: draft, From: "0"})
	for i, result := range results {
		text, err := json.Marshal(result)
		require.NoError(f.t, err)
		outputs[i] = string(text)
	}
	return outputs, errs
}

func TestOnlyAnAdminRunsARuleOnColumnsThatNoPublishedRuleReads(t *testing.T) {
	f := newFixture(t)
	f.produceValues("pay", time.Hour, paymentRow)
	f.produceValues("ledger", time.Hour, newRow("other", 1))
	const sides = "pay: {key: row.no}, ledger: {key: row.no}}"
	newPayDraft := func(side string) Draft {
		return f.newDraft(sides, "pay: {"+side+"}, ledger: {key: row.no}}")
	}
	for draft, field := range map[Draft]string{
		newPayDraft(`key: row.email`):                                     "row.email of source pay",
		newPayDraft(`key: "row['email']"`):                                "row.email of source pay",
		newPayDraft(`key: "row['em' + 'ail']"`):                           "row.* of source pay",
		newPayDraft(`key: "cel.bind(r, row, r.email)"`):                   "row.* of source pay",
		newPayDraft(`key: row.no, filter: row.email.startsWith('a')`):     "row.email of source pay",
		newPayDraft(`key: row.no, map: {x: "log('x', row.email) != ''"}`): "row.email of source pay",
		newPayDraft(`key: meta.key`):                                      "meta.key of source pay",
		newPayDraft(`key: lookup.order(row.id).no`):                       "lookup.order.no",
		newPayDraft(`key: "[lookup.order(row.id)][0].no"`):                "lookup.order.*",
		f.newDraft(sides, sides+`, check: "pay.email == []"`):             "row.email of source pay",
		f.newDraft(sides, sides+`, check: "pay.all(p, p.email == '')"`):   "row.email of source pay",
	} {
		_, errs := f.runDraft(f.newMemberContext(), draft, "booked", "")
		for _, err := range errs {
			require.ErrorIs(t, err, auth.ErrForbidden, draft.Text)
			require.ErrorContains(t, err, "no published rule reads "+field+". ")
		}
	}
	columns, err := f.ListColumns(f.newMemberContext(), "pay")
	require.NoError(t, err)
	require.Contains(t, columns, Column{"email", "string"})

	draft := newPayDraft(`key: row.email, filter: meta.op != 'delete'`)
	requireEmailIsVisible := func(ctx context.Context) {
		outputs, errs := f.runDraft(ctx, draft, "booked", "")
		require.Equal(t, [2]error{}, errs)
		require.Contains(t, outputs[0], "ann@private.example")
	}
	requireEmailIsVisible(t.Context())
	_, err = f.PublishDraft(f.newMemberContext(), PublishRequest{Draft: draft, Actor: "ann"})
	require.NoError(t, err)
	draft.BaseVersion = 2
	requireEmailIsVisible(f.newMemberContext())

	f.publishEdit("pay: {key: row.no}, ledger", "pay: {key: row.no, filter: size(row) > 0}, ledger")
	draft = Draft{3, newPayDraft("key: row.no, filter: size(row) > 0").Text}
	_, errs := f.runDraft(f.newMemberContext(), draft, "booked", "")
	require.Equal(t, [2]error{}, errs)
	_, errs = f.runDraft(f.newMemberContext(), Draft{3, newPayDraft(`key: "row['em' + 'ail']"`).Text}, "booked", "")
	require.ErrorIs(t, errs[0], auth.ErrForbidden, "a published read of the whole row reveals no column")
}

func TestMemberGateSamplesHaveOnlyWhatPublishedRulesRead(t *testing.T) {
	f := newFixture(t)
	f.produceValues("pay", time.Hour, paymentRow, `not JSON, and private`)
	draft := f.newDraft("fields: {card: {sensitive: true}}",
		"fields: {card: int, email: {rule: int(row.email) > 0}}, checks: {json: row.email > 0}")
	outputs, errs := f.runDraft(t.Context(), draft, "", "pay")
	require.Equal(t, [2]error{}, errs)
	for _, output := range outputs {
		require.Contains(t, output, "ann@private.example")
	}

	outputs, errs = f.runDraft(f.newMemberContext(), draft, "", "pay")
	require.Equal(t, [2]error{}, errs)
	for _, output := range outputs {
		require.Contains(t, output, `card fails the gate rule \"type\"`)
		require.NotContains(t, output, "private")
	}
	require.Contains(t, outputs[0], `{\"id\": 1, \"no\": \"A-1\", \"amount\": 5, …}`)
}

func TestOnlyAnAdminSamplesATopicThatNoTeamCovers(t *testing.T) {
	f := newFixture(t)
	const topics = "  topics:\n"
	f.produceValues("salaries", time.Hour, paymentRow)
	for _, topic := range []string{"salaries", ""} {
		draft := f.newDraft(topics, topics+"    salaries: {team: payments, fields: {email: int}}\n")
		_, errs := f.runDraft(f.newMemberContext(), draft, "", topic)
		for _, err := range errs {
			require.ErrorIs(t, err, auth.ErrForbidden)
		}
	}

	withoutTeam := []string{topics, topics + "    salaries: {fields: {email: int}}\n"}
	f.publishEdit(withoutTeam...)
	for ctx, sampleCount := range map[context.Context]int{t.Context(): 1, f.newMemberContext(): 0} {
		preview, err := f.PreviewDraft(ctx, PreviewRequest{Draft: Draft{2, f.newDraft(withoutTeam...).Text}})
		require.NoError(t, err)
		require.Len(t, preview.Gate.Samples, sampleCount)
	}
}

func TestMemberDeadLettersOmitUnconvertibleValues(t *testing.T) {
	f := newFixture(t)
	replacements := []string{
		"{topic: ledger, id: row.id}",
		"{topic: ledger, id: row.id, format: maxwell, max_delay: 1s, columns: {tax: decimal}}",
	}
	f.publishEdit(replacements...)
	f.produceValues("ledger", time.Hour, `{"database": "d", "table": "t", "type": "insert", "ts": 1700000000,
		"data": {"id": 1, "no": "A", "tax": "private"}}`)
	draft := Draft{2, f.newDraft(replacements...).Text}
	outputs, errs := f.runDraft(f.newMemberContext(), draft, "booked", "")
	require.Equal(t, [2]error{}, errs)
	for _, output := range outputs {
		require.Contains(t, output, "column tax: the text is not a number")
		require.NotContains(t, output, "private")
	}
}
