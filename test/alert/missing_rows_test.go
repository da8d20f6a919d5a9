//go:build real

package alert_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/internal/status"
	"tallygate/stages"
	"tallygate/stages/alert/receiver"
	"tallygate/test/servers"
)

func TestCaseLinksToKeylessDeadLettersUntilDiscarded(t *testing.T) {
	t.Parallel()
	webhook := servers.StartWebhook(t)
	f := newFixture(t, singleWebhookTopology, webhook.URL)
	f.startRoles()
	f.produceRecords(&kgo.Record{Topic: f.prefix + "-ledger", Value: []byte("not JSON")}, f.newRow("pay", "A", "1"))
	message := decodeJSON[receiver.Message](t,
		webhook.WaitForRequest(t, formatTypeField(receiver.CaseOpened), formatKeyField("A")).Body)
	link := "http://" + f.consoleAddress + "/dead-letters?keyless=true&rule=settle"
	require.Equal(t, &receiver.KeylessDeadLetters{Count: 1, Link: link}, message.KeylessDeadLetters)
	require.Contains(t, message.Lines[0], link)
	require.Contains(t, f.mustRunCommand("cases", "show", message.CaseIDs[0]),
		"keyless dead letters (1): see `tallygate dead-letters list --keyless --rule settle`")

	deadLetters := runListCommand[stages.DeadLetter](f, "dead-letters", "list", "--keyless", "--rule", "settle")
	require.Len(t, deadLetters, 1)
	require.Contains(t, f.runCommand("dead-letters", "discard", deadLetters[0].ID).Stderr, "--reason is required")
	f.mustRunCommand("dead-letters", "discard", deadLetters[0].ID, "--reason", "a test record", "--by", "ann")
	require.Empty(t, runListCommand[stages.DeadLetter](f, "dead-letters", "list"))
	require.Regexp(t, deadLetters[0].ID+" .* ann +a test record", f.mustRunCommand("dead-letters", "list", "--discarded"))
	f.produceRecords(f.newRow("pay", "B", "1"))
	require.NotContains(t, webhook.WaitForRequest(t, formatTypeField(receiver.CaseOpened), formatKeyField("B")).Body,
		"keyless_letters")
}

func TestUnverifiableKeysAreNotifiedOnceListedAndCounted(t *testing.T) {
	t.Parallel()
	const keyCount, retain = 300, 2 * time.Second
	webhook := servers.StartWebhook(t)
	f := newFixture(t, singleWebhookTopology+`
rules: {settle: {sides: {pay: {key: row.no}, ledger: {key: row.no}}, grace: 1s, retain: %s}}`, webhook.URL, retain)
	produceRows := func(amount string, sources ...string) {
		var records []*kgo.Record
		for i := range keyCount {
			for _, source := range sources {
				records = append(records, f.newRow(source, fmt.Sprint("K", i), amount))
			}
		}
		f.produceRecords(records...)
	}
	produceRows("1", "pay", "ledger")
	expiry := time.Now().Add(2 * retain)
	f.startRoles()
	getRule := func() status.Rule { return runListCommand[status.Report](f, "status")[0].Rules[0] }
	servers.WaitUntil(t, "the keys to expire", func() bool { return getRule().Watermark.After(expiry) })

	produceRows("2", "pay")
	webhook.WaitForRequest(t, formatTypeField(receiver.Unverifiable),
		"settle: 300 keys became unverifiable: its rows expired under retain")
	servers.WaitUntil(t, "the gauge", func() bool {
		return strings.Contains(f.getConsolePath("/metrics"), `tallygate_unverifiable_keys{rule="settle"} 300`)
	})
	require.EqualValues(t, keyCount, getRule().UnverifiableKeyCount)
	output := f.runCommand("unverifiable", "list", "--rule", "settle")
	require.Regexp(t, `settle +K0 +\S+ +its rows expired`, output.Stdout)
	require.Contains(t, output.Stderr, "Showing the first 200 of 300")
	require.Len(t, runListCommand[any](f, "unverifiable", "list"), keyCount)
	require.Contains(t, f.mustRunCommand("trace", "K7"), "the key is unverifiable: its rows expired")
	require.Len(t, webhook.ListRequests(formatTypeField(receiver.Unverifiable)), 1)
}

func TestTraceRecomputesNoVerdictAfterMappedRowsAreDeleted(t *testing.T) {
	t.Parallel()
	webhook := servers.StartWebhook(t)
	f := newFixture(t, singleWebhookTopology, webhook.URL)
	f.startRoles()
	f.produceRecords(f.newRow("pay", "A", "1"))
	webhook.WaitForRequest(t, formatTypeField(receiver.CaseOpened), formatKeyField("A"))
	require.Contains(t, f.mustRunCommand("trace", "A"), "the key fails")

	admin := kadm.NewClient(f.client)
	servers.WaitUntil(t, "the row to be deleted from the mapped topic", func() bool {
		committed, err := admin.FetchOffsets(t.Context(), f.prefix+".match")
		require.NoError(t, err)
		_, err = admin.DeleteRecords(t.Context(), committed.Offsets())
		require.NoError(t, err)
		return !strings.Contains(f.mustRunCommand("trace", "A"), "the row is under key A")
	})
	f.produceRecords(f.newRow("ledger", "A", "1"))
	webhook.WaitForRequest(t, formatTypeField(receiver.CaseResolved), formatKeyField("A"))
	traced := f.runCommand("trace", "A")
	require.Contains(t, traced.Stdout, "the case resolves")
	require.NotContains(t, traced.Stdout, "the key fails", "the ledger's row alone would fail")
	require.Contains(t, traced.Stderr, "Kafka has deleted the start of the mapped topic")
}
