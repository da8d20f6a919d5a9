//go:build real

package pipeline_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/event"
	"tallygate/stages/alert/receiver"
	"tallygate/test/servers"
)

func TestTeamChangeReassignsCasesAndBreaker(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createSourceTopics(1)
	booksHook := servers.StartWebhook(t)
	f.writeConfig(mustReplace(t, topicSources, "grace: 1s", "grace: 1s, team: payments, breaker: {cases: 0}") +
		"\nreceivers: {hook: {webhook: " + f.webhook.URL + "}, books-hook: {webhook: " + booksHook.URL + "}}" +
		"\nteams: {payments: {receivers: [hook]}, books: {receivers: [books-hook]}}")
	f.startWorker()
	f.waitForVerdicts()
	f.produce(f.newRecord("pay", 1, "A", 5, time.Now()))
	f.waitForNotification(receiver.BreakerTripped)

	f.editConfig("team: payments", "team: books")
	f.mustRun("apply", "--wait")
	require.Equal(t, "books", f.expectCases("A open 5")[0].Team)
	require.Empty(t, runJSONCommand[event.Case](f, "cases", "list", "--team", "payments"))
	require.Equal(t, "books", runJSONCommand[event.Breaker](f, "breakers", "list")[0].Team)

	f.produce(f.newRecord("ledger", 1, "A", 5, time.Now()))
	booksHook.WaitForRequest(t, formatTypeField(receiver.CaseResolved), formatKeyField("A"))
}
