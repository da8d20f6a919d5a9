package group

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/violation"
	"tallygate/stages"
	"tallygate/stages/alert/notification"
	"tallygate/stages/alert/receiver"
	"tallygate/stages/alert/route"
)

func TestAlertmanagerAlertHasMinFiringDurationAndIsRefreshed(t *testing.T) {
	f := newFixture(t, "pager")
	f.resolveCase(f.openCase("A", 1))
	f.advanceClock(receiver.MinFiringDuration - time.Second)
	require.Len(t, f.listMessages("pager", receiver.KindCases), 1)
	f.advanceClock(time.Second)
	require.Len(t, f.listMessages("pager", receiver.KindCases), 2)

	f.advanceClock(time.Minute)
	f.openCase("B", 1)
	const refreshCount = 20
	previousCount := len(f.requests)
	for range refreshCount {
		f.advanceClock(receiver.RefreshInterval)
	}
	require.Len(t, f.requests, previousCount+1+refreshCount)
}

// routeSourceAlert routes an alert about the source pay, as the monitor does.
func (f *fixture) routeSourceAlert(messageType, line string) {
	subject := receiver.Subject{Kind: receiver.KindSource, Team: "payments", Source: "pay"}
	alert := &notification.Alert{Type: messageType, Count: 1, Line: line}
	router := route.NewRouter(f.getPlan(), discardLog)
	router.Outbox = kafka.Outbox{}
	router.RouteAlert(subject, alert)
	f.produce(router.Outbox)
}

func TestOnlyStateTransitionsOfSourceAreNotified(t *testing.T) {
	f := newFixture(t, "hook")
	for i, messageType := range []string{
		receiver.SourceRecovered, receiver.SourceStalled, receiver.SourceStalled,
		receiver.SourceRecovered, receiver.SourceRecovered,
	} {
		f.routeSourceAlert(messageType, fmt.Sprint("alert ", i))
		f.advanceClock(time.Minute)
	}
	require.Equal(t,
		[]string{"source pay is stalled, and its rules' verdicts wait: alert 1", "source pay has recovered: alert 3"},
		f.listSummaries("hook", receiver.KindSource))
}

func TestStallOfRemovedSourceIsNoLongerRefreshed(t *testing.T) {
	f := newFixture(t, "pager")
	getLastRequestTime := func() time.Time { return time.UnixMilli(f.requests[len(f.requests)-1].CreatedMillis) }
	for range 30 {
		f.routeSourceAlert(receiver.SourceStalled, "")
		f.advanceClock(30 * time.Second)
	}
	require.WithinDuration(t, f.now, getLastRequestTime(), receiver.RefreshInterval)
	f.advanceClock(time.Hour)
	require.Greater(t, f.now.Sub(getLastRequestTime()), 30*time.Minute)
}

func TestBurstIsDebouncedIntoOneMessage(t *testing.T) {
	f := newFixture(t, "hook")
	for i := range 300 {
		c := f.newCase(fmt.Sprint(i), 1)
		c.Initial = true
		f.routeCase(c)
		f.routeValues(f.topics.GetDeadLetterTopic("map"), stages.DeadLetter{
			ID: fmt.Sprint(i / 2), Stage: "map", Rule: "settle", Side: "pay", Cause: "key: there is no field no",
		}.EncodeRecord().Value)
		if i%50 == 0 {
			f.advanceClock(time.Second)
		}
	}
	f.advanceClock(time.Minute)
	require.Equal(t, []string{
		"settle: 300 old faults found by a snapshot or a rebuild, off by 300 in all: keys 0, 1, 2, 3, 4 and 295 more",
	}, f.listSummaries("hook", receiver.KindCases))
	require.Equal(t, []string{"settle: 150 records could not be checked: key: there is no field no (stage map, side pay)"},
		f.listSummaries("hook", receiver.KindDeadLetters))
}

func TestDeadLetterMarkersAreNotNotified(t *testing.T) {
	f := newFixture(t, "hook")
	for _, marker := range []stages.DeadLetter{{ID: "a", Superseded: true},
		{ID: "b", Discard: &stages.Discard{By: "ann"}}} {
		f.routeValues(f.topics.GetDeadLetterTopic("map"), marker.EncodeRecord().Value)
	}
	f.advanceClock(time.Minute)
	require.Empty(t, f.requests)
}

func TestUndeliveredReportIsDeduplicated(t *testing.T) {
	f := newFixture(t, "hook, chat")
	report := notification.Record{
		Key: notification.GroupKey{Receiver: "hook", Kind: receiver.KindUndelivered, Team: "payments",
			FailedReceiver: "chat"},
		Alert: &notification.Alert{Type: receiver.Undelivered, ID: "1", Count: 1, Line: "HTTP 410"},
	}
	f.produceNotification(report)
	f.produceNotification(report)
	f.advanceClock(time.Minute)
	messages := f.listMessages("hook", receiver.KindUndelivered)
	require.Len(t, messages, 1)
	require.Equal(t, "receiver chat: 1 notice could not be delivered: HTTP 410", messages[0].Summary)
	require.Equal(t, "/dead-letters?stage=alert&team=payments", messages[0].Link)
}

// routeUnverifiableKeys routes one batch with a tombstone, and a copy of template for each key in [start, end).
func (f *fixture) routeUnverifiableKeys(template event.UnverifiableKey, start, end int) {
	values := [][]byte{nil}
	for key := start; key < end; key++ {
		template.Rule, template.Team, template.Key = "settle", "payments", fmt.Sprint(key)
		values = append(values, event.Marshal(&template))
	}
	f.routeValues(f.topics.Unverifiable, values...)
}

func TestUnverifiableKeysAreAggregatedAndDeduplicated(t *testing.T) {
	f, minInterval := newFixture(t, "hook"), throttleByType[receiver.Unverifiable].minInterval
	template := event.UnverifiableKey{Cause: "Kafka deleted rows of side pay", Time: f.now}
	f.routeUnverifiableKeys(template, 0, 10_000)
	require.Len(t, f.partitions[f.topics.Notifications.Partition(0)], 2, "records of the notices topic")
	f.advanceClock(2 * time.Second)
	f.routeUnverifiableKeys(template, 9_000, 10_005)
	f.advanceClock(time.Minute)
	expected := []string{"settle: 10005 keys became unverifiable: Kafka deleted rows of side pay"}
	require.Equal(t, expected, f.listSummaries("hook", receiver.KindUnverifiable))
	require.Equal(t, "/unverifiable?rule=settle", f.listMessages("hook", receiver.KindUnverifiable)[0].Link)

	f.advanceClock(2 * deduplicationWindow)
	f.routeUnverifiableKeys(template, 0, 10)
	f.routeUnverifiableKeys(event.UnverifiableKey{Cleared: true, Time: f.now}, 0, 10)
	f.routeUnverifiableKeys(event.UnverifiableKey{Shadow: true, Time: f.now}, 20_000, 20_010)
	f.advanceClock(2 * minInterval)
	require.Equal(t, expected, f.listSummaries("hook", receiver.KindUnverifiable))

	template.Time = f.now
	for key := range 4 {
		f.routeUnverifiableKeys(template, key, key+1)
		f.advanceClock(time.Minute)
	}
	f.advanceClock(minInterval)
	require.Equal(t, append(expected,
		"settle: 1 key became unverifiable: Kafka deleted rows of side pay",
		"settle: 3 keys became unverifiable: Kafka deleted rows of side pay",
	), f.listSummaries("hook", receiver.KindUnverifiable))
}

func TestWebhookBodyStaysUnder20KBForAnyUserData(t *testing.T) {
	const caseCount = 12
	for _, text := range []string{strings.Repeat("账", 34_000), strings.Repeat("<", 190), strings.Repeat("<", 1500)} {
		f := newFixture(t, "hook")
		fields, _ := json.Marshal(map[string]string{"memo": text})
		for rowCount := range caseCount {
			c, rows := f.newCase(text, 1), slices.Repeat([]event.CaseRow{{ID: text, Fields: fields}}, rowCount)
			c.ID, c.Sides = fmt.Sprint(rowCount), map[string]event.CaseSide{"pay": {RowCount: rowCount, Rows: rows}}
			f.routeCase(c)
			f.routeValues(f.topics.Violations, violation.Encode(violation.Violation{
				FormatVersion: 1, ID: c.ID, Team: "payments", Topic: "usage", Owner: text, Message: text, Sample: text,
			}))
			deadLetter := stages.DeadLetter{ID: c.ID, Row: text, Cause: text}
			f.routeValues(f.topics.GetDeadLetterTopic("map"), deadLetter.EncodeRecord().Value)
		}
		f.advanceClock(time.Minute)
		sampleCount := 0
		for _, request := range f.requests {
			require.Less(t, len(event.Marshal(&request.Message)), 20_000, request.Message.Type)
			sampleCount += len(request.Message.Cases)
		}
		require.Equal(t, caseCount, sampleCount)
	}
}
